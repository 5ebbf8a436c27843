"""From the verdicts on rules to a recommendation, with what limits it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from trackstop.errors import TrackstopError, require_number
from trackstop.reports.replay.judge import Verdict, judge
from trackstop.reports.replay.recording import Recording

_FEW_RUNS = 5


@dataclass(frozen=True)
class Advice:
    """The result of a replay.

    Attributes:
        monitor: The metric.
        mode: Its direction.
        runs: The runs replayed.
        checks: The checks that they recorded.
        tolerance: The share of the gain that a recommended rule may miss.
        rules: The verdict on each rule.
        recommended: The cheapest rule that serves every run, if one is within the tolerance.
        recommended_for_sweep: A pruning rule that is cheaper still, and keeps the best run.
        notes: Sentences on what the record cannot show.
        steps: The steps that the runs trained, if they count steps.
    """

    monitor: str
    mode: str
    runs: int
    checks: int
    tolerance: float
    rules: list[Verdict]
    recommended: Verdict | None
    recommended_for_sweep: Verdict | None
    notes: list[str]
    steps: int | None = None


def advise(recording: Recording, tolerance: float = 0.01) -> Advice:
    """Judge a range of rules, and pick the cheapest that misses at most `tolerance`.

    A rule is recommended only if it saves checks and could be judged on half of the runs.
    """
    require_number("tolerance", tolerance, 0, 1)
    curves = [curve for curve in recording.curves if curve.finite]
    if all(len(curve.values) < 2 for curve in curves):
        raise TrackstopError(
            f"There is no curve of {recording.monitor!r} to replay: no run has two checks and a "
            "finite value. Set --monitor to a metric that is logged at every validation."
        )
    usable = replace(recording, curves=curves)
    verdicts = judge(usable)
    useful = [v for v in verdicts if v.checks_share < 1 and 2 * v.unjudged <= len(curves)]
    stopping = [verdict for verdict in useful if verdict.family != "Prune"]
    pruning = [verdict for verdict in useful if verdict.family == "Prune"]
    for_each_run = _cheapest(v for v in stopping if v.missed_share <= tolerance)
    for_sweep = _cheapest(v for v in pruning if v.winner_missed_share <= tolerance)
    if for_each_run and for_sweep and for_sweep.checks >= for_each_run.checks:
        for_sweep = None
    return Advice(
        monitor=recording.monitor,
        mode=recording.mode,
        runs=len(curves),
        checks=sum(len(curve.values) for curve in curves),
        tolerance=tolerance,
        rules=verdicts,
        recommended=for_each_run,
        recommended_for_sweep=for_sweep,
        notes=_notes(usable, verdicts, left_out=len(recording.curves) - len(curves)),
        steps=usable.steps,
    )


def _cheapest(verdicts: Iterable[Verdict]) -> Verdict | None:
    return min(verdicts, key=lambda verdict: (verdict.checks, verdict.missed), default=None)


def _notes(recording: Recording, verdicts: list[Verdict], left_out: int) -> list[str]:
    runs, notes = len(recording.curves), list(recording.notes)
    if any(verdict.unjudged for verdict in verdicts):
        incomplete = [curve for curve in recording.curves if not curve.complete]
        who = "The run" if runs == 1 else f"{len(incomplete)} of the {runs} runs"
        notes.append(
            f"{who} may have stopped too early to judge every rule: 'unjudged' counts the records "
            "that end before the rule fires. Later gains are unknown, so any rule may miss more "
            "than is shown. To judge them all, record a longer run with no stop rule."
        )
    if runs < _FEW_RUNS:
        notes.append(
            "With so few runs, the cheapest rule may be lucky; a more patient one is safer."
        )
    if left_out:
        notes.append(f"Runs left out because they have no finite value: {left_out}.")
    return notes
