"""Figures: the one that each run gets, and the overlaid curves of a comparison."""

import io
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator
from numpy.typing import NDArray

_Series = NDArray[np.float64]
_BLUE, _GREEN, _AMBER, _RED = "#2272b4", "#1a8a4a", "#f2b134", "#c82d4c"
_OTHER_SPLIT_COLORS = ("#8a94a0", "#9a6fc4")
_SPLIT = re.compile(r"(?i)(?:^|(?<=[\W_]))(?:train(?:ing)?|val(?:id|idation)?|eval|dev)(?=[\W_]|$)")
_STYLE = {"text.parse_math": False, "font.size": 9, "legend.frameon": False}
_LARGEST = 1e300  # An axis cannot span more.
_LOCK = threading.Lock()  # matplotlib is not thread-safe.


@dataclass(frozen=True)
class RunCurves:
    """What the figure of a run shows. Every list but `cuts` has one item per check.

    Attributes:
        title: The run's name.
        monitor: The name of the monitored metric.
        values: The monitor; may hold NaN and infinity.
        training: The other metrics, NaN where absent.
        cuts: Each cut of the rate, as the first check that trained with it and the new rate.
        counters: The patience counter.
        epochs: The epoch of each check.
        best_index: The best check, if there is one.
        reason: Why training ended.
        steps: The step of each check, if the run counts steps.
    """

    title: str
    monitor: str
    values: list[float]
    training: dict[str, list[float]]
    cuts: list[tuple[int, float]]
    counters: list[int]
    epochs: list[int]
    best_index: int | None
    reason: str
    steps: list[int] | None = None


@dataclass(frozen=True)
class Curve:
    """The monitor of a run by `unit`, "check" or "step"; or its mean and `spread` over runs."""

    label: str
    x: Sequence[int]
    values: Sequence[float]
    best_value: float
    unit: str = "check"
    spread: Sequence[float] | None = None


def draw_run(curves: RunCurves) -> tuple[str, bytes]:
    """Return the file name and content of a run's figure. Safe to call from several threads."""
    with _figure(8, 4.2) as figure:
        axes = _axes(figure, (0.08, 0.12, 0.59, 0.79), curves.title)
        unit, places = _x_axis(curves)
        x = np.array(places, dtype=float)
        axes.set_xlabel(unit)
        lines = {curves.monitor: _finite(curves.values)}
        lines |= {name: _finite(curves.training[name]) for name in _on_other_splits(curves)}
        for (name, y), color in zip(lines.items(), (_BLUE, *_OTHER_SPLIT_COLORS), strict=False):
            dots = "." if len(x) <= 60 or np.isnan(y).any() else ""
            axes.plot(x, y, marker=dots, color=color, label=_text(name, 24))
        _scale(axes, list(lines.values()))
        if len(x):
            _mark(axes, x, curves)
        right = _add_loss_axes(axes, x, curves) if len(lines) == 1 else None
        _legend(axes, right)
        content = io.BytesIO()
        figure.savefig(content, format="png", pil_kwargs={"compress_level": 1})
    return "training.png", content.getvalue()


def warm_up() -> None:
    """Load the fonts and the image writer, so that the first real figure is as fast as the rest."""
    draw_run(RunCurves("run", "loss", [1.0, 2.0], {}, [], [0, 1], [0, 1], 0, "patience"))


def draw_overlay(panels: Mapping[str, Sequence[Curve]], file: Path) -> None:
    """Write one panel of curves per title to `file`, in the format that its suffix names."""
    with _figure(9, 4.2 * len(panels)) as figure:
        share = 1 / len(panels)
        for row, (title, curves) in enumerate(panels.items(), 1):
            axes = _axes(figure, (0.08, 1 - (row - 0.12) * share, 0.6, 0.79 * share), title)
            axes.set_xlabel(curves[0].unit)
            series = [_finite(curve.values) for curve in curves]
            for curve, y in zip(curves, series, strict=True):
                label = f"{_text(curve.label, 26)}: {curve.best_value:.4g}"
                best = np.flatnonzero(y == curve.best_value)[:1].tolist()
                (line,) = axes.plot(curve.x, y, marker="o", markevery=best, label=label)
                if curve.spread is not None:
                    low, high = y - _finite(curve.spread), y + _finite(curve.spread)
                    axes.fill_between(curve.x, low, high, color=line.get_color(), alpha=0.15, lw=0)
            _scale(axes, series)
            _legend(axes)
        figure.savefig(file)


@contextmanager
def _figure(width: float, height: float) -> Iterator[Figure]:
    """A figure that the user's matplotlibrc (TeX, tight layout, fonts) cannot break or slow."""
    with _LOCK, matplotlib.style.context(["default", _STYLE]):
        yield Figure((width, height), dpi=100)


def _x_axis(curves: RunCurves) -> tuple[str, Sequence[int]]:
    """The unit and the place of each check: its step, an epoch of its own, or its index."""
    if curves.steps and curves.steps == sorted(curves.steps):
        return "step", curves.steps
    if len(set(curves.epochs)) == len(curves.values):
        return "epoch", curves.epochs
    return "check", range(len(curves.values))


def _axes(figure: Figure, box: tuple[float, float, float, float], title: str) -> Axes:
    axes = figure.add_axes(box)
    axes.set_title(_text(title, 80), loc="left", y=1)  # A given height spares a layout pass.
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.xaxis.set_label_coords(0.5, -0.09)
    axes.yaxis.set_label_coords(0, 0)
    axes.grid(axis="y", alpha=0.25)
    return axes


def _scale(axes: Axes, series: Sequence[_Series]) -> None:
    """Use a log scale where a linear one would flatten everything near the best value."""
    seen = np.concatenate(series)
    seen = seen[~np.isnan(seen)]
    if len(seen) and 1e-100 < seen.min() < seen.max() / 10 < 1e100:
        axes.set_yscale("log")
        axes.minorticks_off()
        if seen.max() < 300 * seen.min():
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def _mark(axes: Axes, x: _Series, curves: RunCurves) -> None:
    """Add the best check, the last patience window, the rate cuts and the stop."""
    if (best := curves.best_index) is not None:
        place = f"step {curves.steps[best]:,}" if curves.steps else f"epoch {curves.epochs[best]}"
        label = f"best: {curves.values[best]:.4g}, {place}"
        y = _finite([curves.values[best]])
        axes.plot(x[best], y, "o", color=_GREEN, markersize=8, zorder=3, label=label)
    if misses := curves.counters[-1]:
        start = x[max(len(x) - 1 - misses, 0)]
        axes.axvspan(start, x[-1], color=_AMBER, alpha=0.2, lw=0, label=f"patience used: {misses}")
    by_height = axes.get_xaxis_transform()
    if cuts := [check for check, _ in curves.cuts]:
        label = f"rate cut, last to {curves.cuts[-1][1]:.3g}"
        axes.plot(x[cuts], np.full(len(cuts), 0.97), "kv", ms=5, transform=by_height, label=label)
    if len(not_finite := x[~np.isfinite(curves.values)]):
        y = np.full(len(not_finite), 0.03)
        axes.plot(not_finite, y, "x", color=_RED, transform=by_height, label="not finite")
    axes.axvline(x[-1], color=_RED, ls="--", lw=1, label=f"end: {_text(curves.reason, 20)}")


def _add_loss_axes(axes: Axes, x: _Series, curves: RunCurves) -> Axes | None:
    """Put a training loss, if there is one, on a scale of its own beside a monitor unlike it."""
    losses = [name for name in curves.training if "loss" in name.lower() and name != curves.monitor]
    if not losses:
        return None
    name = next((name for name in losses if "train" in name), losses[0])
    right, y = axes.twinx(), _finite(curves.training[name])
    right.spines[["top", "left"]].set_visible(False)
    right.plot(x, y, color=_OTHER_SPLIT_COLORS[0], label=f"{_text(name, 16)} (right)")
    _scale(right, [y])
    return right


def _legend(axes: Axes, right: Axes | None = None) -> None:
    handles = [*axes.lines, *axes.patches]
    if right:
        handles += right.lines
    # Given explicitly, a label that starts with an underscore is not dropped.
    labels = [f" {handle.get_label()}" for handle in handles]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.06 if right else 1.01, 1))


def _on_other_splits(curves: RunCurves) -> list[str]:
    """The metrics that measure what the monitor does, on another split."""

    def stem(name: str) -> list[str]:
        return re.findall(r"[^\W_]+", _SPLIT.sub("", name).lower())

    same = (name for name in curves.training if stem(name) == stem(curves.monitor))
    return [name for name in same if name != curves.monitor][: len(_OTHER_SPLIT_COLORS)]


def _finite(values: Sequence[float]) -> _Series:
    array = np.array(values, dtype=float)
    return np.where(np.abs(array) < _LARGEST, array, np.nan)


def _text(text: str, limit: int) -> str:
    """One line that fits, in the characters that the font has; others would each warn."""
    font = get_font(findfont("DejaVu Sans"))
    line = " ".join(text.split())
    line = line if len(line) <= limit else f"{line[: limit - 1]}…"
    return "".join(char if font.get_char_index(ord(char)) else "\ufffd" for char in line)
