import io
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import matplotlib
import pytest
from matplotlib.figure import Figure
from PIL import Image

from trackstop.reports.figure import RunCurves, draw_run

pytestmark = pytest.mark.filterwarnings("error")


def curves(values, **changes):
    n = len(values)
    best = min(
        (i for i in range(n) if math.isfinite(values[i])), key=values.__getitem__, default=None
    )
    counters = [max(i - (best or 0), 0) for i in range(n)]
    plain = RunCurves("run", "val_loss", values, {}, [], counters, [*range(n)], best, "patience")
    return replace(plain, **changes)


@pytest.fixture
def drawn(monkeypatch):
    """Draws a run, and returns what the legend says and where each of its lines lies."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (figures.append(f), save(f, *a, **k)))

    def draw(run):
        draw_run(run)
        axes = figures[-1].axes[0]
        places = {line.get_label(): list(line.get_xdata()) for line in axes.lines}
        labels = [text.get_text().strip() for text in axes.get_legend().get_texts()]
        return {label: places.get(label) for label in labels}

    return draw


def test_shows_both_curves_the_best_the_window_the_cut_and_the_stop(drawn):
    training = {"train_loss": [1, 0.5, 0.3, 0.2], "val_accuracy": [0.1, 0.2, 0.3, 0.4]}
    run = curves([1, 0.5, 0.6, 0.7], training=training, cuts=[(3, 0.05)])
    assert drawn(replace(run, epochs=[4, 9, 14, 19])) == {
        "val_loss": [4, 9, 14, 19],
        "train_loss": [4, 9, 14, 19],
        "best: 0.5, epoch 9": [9],
        "rate cut, last to 0.05": [19],
        "end: patience": [19, 19],
        "patience used: 2": None,
    }


def test_an_accuracy_gets_the_training_loss_on_a_second_scale(drawn):
    training = {"val_loss": [3, 2], "train_loss": [2, 1]}
    shown = drawn(curves([0.5, 0.9], monitor="val_accuracy", training=training))
    assert "train_loss (right)" in shown


def test_a_run_that_counts_steps_is_drawn_by_them(drawn):
    shown = drawn(curves([1, 0.5, 0.6], steps=[500, 1000, 1500], cuts=[(2, 0.05)]))
    assert shown["val_loss"] == [500, 1000, 1500]
    assert (shown["best: 0.5, step 1,000"], shown["rate cut, last to 0.05"]) == ([1000], [1500])


def test_steps_that_start_again_are_no_axis(drawn):
    assert drawn(curves([1, 0.5, 0.6], steps=[10, 20, 10]))["val_loss"] == [0, 1, 2]


@pytest.mark.parametrize(
    "values",
    [
        [],
        [0.5],
        [math.nan, math.inf, -math.inf],
        [1e308, -1e308, 0, 5e-324],
        [1, 1e30, 1e299],
        [1 / (1 + i) for i in range(10_000)],
    ],
)
def test_any_curve_gives_an_image(values):
    name, content = draw_run(curves(values, cuts=[(0, 0.1)] if values else []))
    assert name == "training.png"
    assert Image.open(io.BytesIO(content)).size == (800, 420)


def test_user_text_stays_text_whatever_the_matplotlibrc(drawn):
    run = curves([1, 2], title="$\\oops{$ <b>\n損失 \ud800\0" * 40, monitor="_$\\x$", reason="$_$")
    with matplotlib.rc_context({"text.usetex": True}):
        assert {"_$\\x$", "end: $_$"} <= set(drawn(run))


def test_threads_draw_the_same_image():
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(draw_run, [curves([3, 1, 2])] * 4))) == 1
