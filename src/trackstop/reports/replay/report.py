"""Advice as a table and sentences, for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from trackstop.reports.replay.judge import Verdict
from trackstop.reports.replay.recommend import Advice


def show(advice: Advice) -> None:
    """Print the verdicts, the recommendation and the notes."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # A pipe or a log gets one line per rule.
    runs = "1 run" if advice.runs == 1 else f"{advice.runs:,} runs"
    title = f"{advice.monitor!r} ({advice.mode}): {runs}, {advice.checks:,} checks recorded"
    if advice.steps is not None:
        title += f" in {advice.steps:,} steps"
    console.print(title, style="bold")
    console.print(_table(advice))
    console.print()
    for sentence in (*_recommendations(advice), *advice.notes):
        console.print(sentence)


def _table(advice: Advice) -> Table:
    titles = ["checks", "steps", "spent", "missed", "of gain", "winner", "unjudged"]
    if advice.runs == 1:
        titles.remove("winner")
    if advice.steps is None:
        titles.remove("steps")
    table = Table(
        Column("rule", overflow="fold"),
        *(Column(title, justify="right", no_wrap=True) for title in titles),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for verdict in advice.rules:
        cells = _cells(verdict)
        picked = verdict in (advice.recommended, advice.recommended_for_sweep)
        style = "bold green" if picked else None
        table.add_row(verdict.rule, *(cells[title] for title in titles), style=style)
    return table


def _cells(verdict: Verdict) -> dict[str, str]:
    return {
        "checks": f"{verdict.checks:,}",
        "steps": f"{verdict.steps or 0:,}",
        "spent": f"{verdict.checks_share:.0%}",
        "missed": f"{verdict.missed:.3g}",
        "of gain": f"{verdict.missed_share:.1%}",
        "winner": f"{verdict.winner_missed_share:.1%}",
        "unjudged": str(verdict.unjudged or "-"),
    }


def _recommendations(advice: Advice) -> list[str]:
    if pick := advice.recommended:
        sentences = [
            f"Recommended: stop={pick.rule}. It spends {_cost(pick, advice)} and "
            f"misses {pick.missed_share:.1%} of the gain."
        ]
    else:
        sentences = [
            "No recommendation: no rule that can be judged here saves checks and misses at most "
            f"{100 * advice.tolerance:g}% of the gain. Train for longer, or raise --tolerance."
        ]
    if pick := advice.recommended_for_sweep:
        sentences.append(
            f"If only the best run matters: stop={pick.rule}. It spends {_cost(pick, advice)}, "
            f"and the winner misses {pick.winner_missed_share:.1%} of the gain."
        )
    return sentences


def _cost(verdict: Verdict, advice: Advice) -> str:
    steps = "" if verdict.steps is None else f" ({verdict.steps:,} of {advice.steps:,} steps)"
    return f"{verdict.checks_share:.0%} of the checks{steps}"
