"""The checks that rules spend against the value that they miss."""

from itertools import groupby
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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
    sweep = field == "winner_missed_share"
    shown = [verdict for verdict in advice.rules if sweep or verdict.family != "Prune"]
    points = {v: (100 * v.checks_share, 100 * getattr(v, field)) for v in shown}
    for family, group in groupby(shown, lambda verdict: verdict.family):
        verdicts, color = list(group), _COLORS[family]
        axes.plot(*zip(*map(points.__getitem__, verdicts), strict=True), color=color, label=family)
        for point, same in groupby(verdicts, points.__getitem__):
            verdict = next(same)
            face = "white" if verdict.unjudged else color
            axes.plot(*point, "o", color=color, markerfacecolor=face)
            shift = (4, 4) if family == "EarlyStopping" else (-14, -11)
            label = f"{verdict.setting:g}"
            axes.annotate(label, point, shift, textcoords="offset points", color=color, fontsize=8)
    if any(verdict.unjudged for verdict in shown):
        axes.plot(
            [], "o", color="grey", markerfacecolor="white", label="some records end too early"
        )
    if pick := (sweep and advice.recommended_for_sweep) or advice.recommended:
        axes.plot(*points[pick], "k*", markersize=16, fillstyle="none", label=pick.rule)
    axes.axhline(100 * advice.tolerance, color="grey", linestyle=":", label="tolerance")
    axes.set(xlabel="checks spent (% of those recorded)", ylabel="gain missed (%)")
    axes.margins(0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
