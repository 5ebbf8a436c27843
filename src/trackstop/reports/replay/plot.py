"""The checks that rules spend against the value that they miss."""

from itertools import groupby
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trackstop.reports.replay.judge import Verdict
from trackstop.reports.replay.recommend import Advice

_COLORS = {"EarlyStopping": "#2272b4", "TrendStopping": "#1a8a4a", "Prune": "#c82d4c"}


def draw_front(advice: Advice, file: Path) -> None:
    """Write the plot to `file`, in the format that its suffix names."""
    panels = {"missed_share": "Mean over the runs" if advice.runs > 1 else "This run"}
    if any(verdict.family == "Prune" for verdict in advice.rules):
        panels["winner_missed_share"] = "The best run of the sweep"
    with matplotlib.style.context("default"):
        figure = Figure((6 * len(panels), 4.5), layout="constrained")
        for place, (field, title) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), place, title=title)
            _panel(axes, advice, field)
        figure.savefig(file)


def _panel(axes: Axes, advice: Advice, field: str) -> None:
    for_sweep = field == "winner_missed_share"
    verdicts = [verdict for verdict in advice.rules if for_sweep or verdict.family != "Prune"]
    for family, members in groupby(verdicts, lambda verdict: verdict.family):
        _draw_family(axes, family, list(members), field)
    if any(verdict.unjudged for verdict in verdicts):
        label = "some records end too early"
        axes.plot([], "o", color="grey", markerfacecolor="white", label=label)
    pick = advice.recommended
    if for_sweep and advice.recommended_for_sweep:
        pick = advice.recommended_for_sweep
    if pick:
        axes.plot(*_point(pick, field), "k*", markersize=16, fillstyle="none", label=pick.rule)
    axes.axhline(100 * advice.tolerance, color="grey", linestyle=":", label="tolerance")
    axes.set(xlabel="checks spent (% of those recorded)", ylabel="gain missed (%)")
    axes.margins(0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)


def _draw_family(axes: Axes, family: str, verdicts: list[Verdict], field: str) -> None:
    """A line through one kind of rule. Of several settings at one point, the first is named."""
    color = _COLORS[family]
    points = [_point(verdict, field) for verdict in verdicts]
    axes.plot([x for x, _ in points], [y for _, y in points], color=color, label=family)
    shift = (4, 4) if family == "EarlyStopping" else (-14, -11)
    for point, at_point in groupby(verdicts, lambda verdict: _point(verdict, field)):
        verdict = next(at_point)
        axes.plot(*point, "o", color=color, markerfacecolor="white" if verdict.unjudged else color)
        label = f"{verdict.setting:g}"
        axes.annotate(label, point, shift, textcoords="offset points", color=color, fontsize=8)


def _point(verdict: Verdict, field: str) -> tuple[float, float]:
    return 100 * verdict.checks_share, 100 * getattr(verdict, field)
