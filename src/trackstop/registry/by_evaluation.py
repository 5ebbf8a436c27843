"""Choosing a version by scoring the holder and its challengers on the same examples."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trackstop.errors import TrackstopError
from trackstop.registry.choice import Choice, Contest, Verdict
from trackstop.registry.evaluation import Evaluated, Evaluator
from trackstop.registry.paired import FEWEST_EXAMPLES, paired_gain
from trackstop.registry.versions import Version, best_first
from trackstop.store.failures import brief
from trackstop.store.queries import Basis

MOST_CHALLENGERS = 10
_log = logging.getLogger("trackstop")


def choose(
    contest: Contest, evaluator: Evaluator, confidence: float, named: Version | None
) -> Choice:
    """The best challenger that is shown to beat the holder; `named` is the only one, if given."""
    challengers, refusals = _challengers(contest, named)
    if not challengers:
        nothing = Choice("unchanged", f"{contest.stays}: no newer version is eligible.")
        return refusals[0] if refusals else nothing
    holder = evaluator.attempt(contest.holder) if contest.holder else None
    if isinstance(holder, Exception):
        raise holder
    evaluated, notes = _evaluate_all(evaluator, challengers)
    contenders = [holder, *evaluated] if holder else evaluated
    basis = evaluator.basis(contenders)
    scores = {each.version.number: each.means(basis.monitor) for each in contenders}
    evaluated.sort(
        key=lambda each: (
            basis.order(scores[each.version.number].get(basis.monitor)),
            each.version.number,
        )
    )
    judge = _Judge(contest, basis, holder, confidence, tried=len(evaluated))
    choices = [judge.judge(each) for each in evaluated]
    choice = next((each for each in choices if each.version), choices[0])
    held = [each.challenger for each in (*refusals, *choices) if each.verdict == "held back"]
    if others := [str(number) for number in held if number != choice.challenger]:
        notes.append(f"Held back, and not to be promoted without force: {', '.join(others[:10])}.")
    if choice.version is None and named is None:
        notes += _newest_left_out(contest, challengers, refusals)
    return replace(choice, scores=scores | choice.scores).adding(notes)


def _newest_left_out(
    contest: Contest, challengers: Sequence[Version], refusals: Sequence[Choice]
) -> list[str]:
    """Say so if the newest version was not tried: one lucky stored score can hide it for good."""
    newest = next(contest.allowed(contest.versions.all), None)
    if newest is None or newest.score is None:
        return []
    if any(each.challenger == newest.number for each in refusals):
        return []
    return [
        f"Version {newest.number} was not evaluated, as version {each.number} stands for its group "
        f"by the stored scores. To try it, pass version={newest.number}."
        for each in challengers
        if each.number != newest.number and each.score and each.score.group == newest.score.group
    ]


def _challengers(contest: Contest, named: Version | None) -> tuple[list[Version], list[Choice]]:
    """The best stored of each group, from the newest groups; and the refusals on the way."""
    refusals: list[Choice] = []
    groups: dict[Hashable, list[Version]] = defaultdict(list)
    if named:
        groups[named.number].append(named)
    else:
        newer = [each for each in contest.versions.all if each.number > (contest.alias.holder or 0)]
        for version in contest.allowed(newer):
            # Without a stored score there is nothing to rank it by, so it is a group of its own.
            groups[version.score.group if version.score else version.number].append(version)
        if newer and (veto := contest.vetoes.against(newer[0])):
            refusals.append(contest.held_back(newer[0], veto))
    challengers: list[Version] = []
    for group in groups.values():
        for version in best_first(group) or group:
            if why := contest.gates.broken_signature(version, contest.holder):
                refusals.append(contest.held_back(version, why))
            else:
                challengers.append(version)
                break
        if len(challengers) == MOST_CHALLENGERS:
            break
    return challengers, refusals


def _evaluate_all(
    evaluator: Evaluator, challengers: Sequence[Version]
) -> tuple[list[Evaluated], list[str]]:
    """One broken version must not keep out the others. If all fail, that is raised."""
    attempts = {version.number: evaluator.attempt(version) for version in challengers}
    failures = {number: each for number, each in attempts.items() if isinstance(each, Exception)}
    if len(failures) == len(attempts):
        raise next(iter(failures.values()))
    notes = [
        f"Version {number} could not be evaluated ({type(error).__name__}: {brief(error)})."
        for number, error in failures.items()
    ]
    for note in notes:
        _log.warning("trackstop: %s", note)
    return [each for each in attempts.values() if isinstance(each, Evaluated)], notes


@dataclass(frozen=True)
class _Judge:
    """Judges each of `tried` challengers against the holder."""

    contest: Contest
    basis: Basis
    holder: Evaluated | None
    confidence: float
    tried: int

    def judge(self, challenger: Evaluated) -> Choice:
        version, holder, name = challenger.version, self.holder, self.contest.alias.name
        stays = f"@{name} stays with {self._named(holder)}" if holder else self.contest.stays
        for each in filter(None, (holder, challenger)):
            if not np.isfinite(each.of(self.basis.monitor)).all():
                problem = f"evaluate gave version {each.version.number} scores that are not finite"
                verdict: Verdict = "not comparable" if each is holder else "no better"
                return Choice(verdict, f"{stays}: {problem}.", challenger=version.number)
        goes = f"@{name} goes to {self._named(challenger)}"
        if holder is None:
            reason = f"{goes}, the best of {self.tried} evaluated; it had no holder."
            return Choice("promoted", reason, version, version.number)
        wins, evidence, interval = self._compare(challenger, holder)
        if not wins:
            reason = f"{stays}: {self._named(challenger)} is not shown to be better. {evidence}"
            return Choice("no better", reason, challenger=version.number, interval=interval)
        old, new = self._metrics(holder, challenger), self._metrics(challenger, holder)
        scores = {holder.version.number: old, version.number: new}
        if why := self.contest.gates.broken_bound(old, new):
            return replace(self.contest.held_back(version, why), scores=scores, interval=interval)
        reason = f"{goes}, which beats {self._named(holder)}. {evidence}"
        return Choice("promoted", reason, version, version.number, scores, interval)

    def _compare(
        self, challenger: Evaluated, holder: Evaluated
    ) -> tuple[bool, str, tuple[float, float] | None]:
        """Whether the challenger wins, a sentence on the evidence, and the gain's interval."""
        new, old = challenger.of(self.basis.monitor), holder.of(self.basis.monitor)
        if new.shape != old.shape:
            raise TrackstopError(
                f"evaluate returned {new.size} scores for version {challenger.version.number} and "
                f"{old.size} for the holder. Score the same examples, in the same order."
            )
        gains = old - new if self.basis.mode == "min" else new - old
        margin = f"min_gain is {self.contest.min_gain:g}"
        if gains.ndim == 0:
            wins = self.contest.beats_by_margin(float(new), float(old), self.basis.mode)
            no_test = "No test was made, as evaluate gave a plain number, not one for each example."
            return wins, f"The gain is {gains:.4g}, and {margin}. {no_test}", None
        if gains.size < FEWEST_EXAMPLES:
            return False, f"The test needs {FEWEST_EXAMPLES} examples, and got {gains.size}.", None
        gain = paired_gain(gains, self.confidence, self.tried)
        low, high = float(gain.low), float(gain.high)
        allowing = f", allowing for {self.tried} challengers" if self.tried > 1 else ""
        evidence = (
            f"On {gains.size:,} examples the gain is {gain.mean:.4g} ({100 * self.confidence:g}% "
            f"interval {low:.4g} to {high:.4g}{allowing}), and {margin}."
        )
        if not gain.conclusive:
            evidence += f" They differ on {np.count_nonzero(gains)}, which is too few to tell."
        return bool(gain.exceeds(self.contest.min_gain)), evidence, (low, high)

    def _metrics(self, one: Evaluated, other: Evaluated) -> dict[str, float]:
        """The evaluated means of `one`; and stored values that may be compared with the other's."""
        means = one.means(self.basis.monitor)
        if one.version.is_comparable(other.version):
            evaluated = {*means, *one.values, *other.values}
            stored = self.contest.gates.bounded_metrics(one.version)
            means |= {key: value for key, value in stored.items() if key not in evaluated}
        return means

    def _named(self, contender: Evaluated) -> str:
        monitor = self.basis.monitor
        mean = contender.means(monitor).get(monitor)
        value = "" if mean is None else f" (evaluated {monitor} {mean:.6g})"
        return f"version {contender.version.number}{value}"
