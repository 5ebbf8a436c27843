import pandas as pd
import pytest
from support.registry import Shelf

import trackstop as ts
from trackstop.reports import figure, ranking
from trackstop.reports.params import without_twins
from trackstop.reports.replay.from_mlflow import read_mlflow
from trackstop.store import names


@pytest.fixture
def shelf(client, name):
    return Shelf(client, name)


def test_ranks_by_the_best_value_not_the_last(shelf):
    a = shelf.add(0.5, 0.2, 0.9, name="A", params={"hidden": 8, "seed": 1})
    shelf.add(0.5, 0.4, 0.3, name="B", params={"hidden": 16, "seed": 1})
    runs = ts.compare(shelf.name)
    assert list(runs["name"]) == ["A", "B"]
    assert runs.drop(columns="dataset").iloc[0].to_dict() == {
        "run_id": a,
        "name": "A",
        "best_value": 0.2,
        "best_epoch": 1,
        "reason": "patience",
        "version": 1,
        "model": shelf.name,
        "rank": 1,
        "monitor": "val_loss",
        "mode": "min",
        "hidden": "8",
    }


def test_ranks_across_pages_and_puts_the_earlier_of_equals_first(shelf, monkeypatch):
    monkeypatch.setattr(ranking, "_PAGE", 2)
    ids = [shelf.add(value, monitor="acc@5", mode="max") for value in (0.9, 0.1, 0.9, 0.5, 0.7)]
    assert list(ts.compare(shelf.name)["run_id"]) == [ids[i] for i in (0, 2, 4, 3, 1)]


def test_never_ranks_across_monitors_modes_or_datasets(shelf):
    shelf.add(0.5, name="second")
    shelf.add(0.1, name="other data", dataset="easy")
    shelf.add(0.2, name="other mode", mode="max")
    shelf.add(0.3, name="other monitor", monitor="mae")
    shelf.add(0.4, name="first")
    runs = ts.compare(shelf.name)
    assert list(runs["name"][:2]) == ["first", "second"]
    assert list(runs["rank"]) == [1, 2, 1, 1, 1]


def test_marks_unfinished_runs_and_leaves_out_foreign_and_deleted_ones(shelf, client):
    shelf.add(name="no check", reason="completed")
    shelf.add(0.9, 0.1, reason=None, monitor="val_loss")
    shelf.add(0.2, reason=None, status="KILLED")
    shelf.add(0.3, status="RUNNING")  # It logged into the user's own run.
    client.delete_run(shelf.add(0.0))
    client.create_run(shelf.experiment_id)
    runs = ts.compare(shelf.name)
    assert list(runs["reason"]) == ["running", "killed", "patience", "completed"]
    assert (runs["best_value"][0], runs["best_epoch"][0]) == (0.1, 1)
    assert runs.iloc[-1][["best_value", "best_epoch", "version", "rank"]].isna().all()


def test_the_stored_weights_count_when_the_metrics_are_ahead_of_them(shelf, client):
    client.set_tag(shelf.add(0.5, 0.1), names.BEST_VALUE, "0.5")
    assert list(ts.compare(shelf.name)["best_value"]) == [0.5]


def test_params_never_replace_a_column(shelf):
    shelf.add(0.1, name="A", params={"name": "x", "params.name": "y", "only_a": 1})
    shelf.add(0.2, name="B", params={"name": "z", "params.name": "w"})
    runs = ts.compare(shelf.name)
    assert list(runs.iloc[0][["name", "params.name", "params.params.name"]]) == ["A", "x", "y"]
    assert pd.isna(runs["only_a"][1])


def test_an_empty_experiment_has_the_columns_and_nothing_to_plot(shelf, tmp_path):
    assert list(ts.compare(shelf.name)["best_value"]) == []
    with pytest.raises(ts.TrackstopError, match="nothing to plot"):
        ts.compare(shelf.name, plot=tmp_path / "plot.png")


def test_defaults_to_the_experiment_of_the_newest_run(shelf):
    run_id = shelf.add(0.5)
    assert list(ts.compare()["run_id"]) == [run_id]


def test_a_missing_experiment_or_store_is_explained_and_not_created(shelf, client, tmp_path):
    with pytest.raises(ts.TrackstopError, match=f"no experiment 'tpyo'.*'{shelf.name}'"):
        ts.compare("tpyo")
    client.delete_experiment(shelf.experiment_id)
    with pytest.raises(ts.TrackstopError, match="deleted"):
        ts.compare(shelf.name)
    with pytest.raises(ts.TrackstopError, match="no MLflow store"):
        ts.compare("x", tracking_uri=f"sqlite:///{tmp_path}/none.db")
    assert not list(tmp_path.iterdir())


def test_plots_each_group_in_a_panel_of_its_own(shelf, panels, tmp_path):
    shelf.add(0.5, 0.2, 0.9, name="A")
    shelf.add(0.5, float("inf"), name="_$B$")
    shelf.add(0.7, name="C", monitor="F1 (macro)", mode="max")
    ts.compare(shelf.name, plot=tmp_path / "plot.png")
    assert {title: [c.values for c in curves] for title, curves in panels.items()} == {
        "val_loss (min)": [[0.5, 0.2, 0.9], [0.5, float("inf")]],
        "F1 (macro) (max)": [[0.7]],
    }
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def panels(monkeypatch):
    """What the last plot drew."""
    seen, draw = {}, figure.draw_overlay
    monkeypatch.setattr(figure, "draw_overlay", lambda p, file: (seen.update(p), draw(p, file)))
    return seen


def test_over_ranks_by_the_mean_and_not_by_a_lucky_seed(shelf, client, caplog):
    for config, values in {"lucky": [0.4, 0.7, 0.7], "steady": [0.49, 0.5, 0.51]}.items():
        for seed, value in enumerate(values):
            params = {"config": config, "seed": seed, "data.seed": seed}
            shelf.add(value, params=params, metrics={"test_acc": 1 - value})
    for reason in (None, "error", "pruned"):
        shelf.add(9.0, params={"config": "steady", "seed": 7, "data.seed": 7}, reason=reason)
    client.create_run(shelf.experiment_id)
    table = ts.compare(shelf.name, over="seed", metrics=["test_acc"])
    assert list(table["config"]) == ["steady", "lucky"]
    assert table.drop(columns="dataset").iloc[0].to_dict() == {
        "best_value": pytest.approx(0.5),
        "std": pytest.approx(0.01),
        "n": 3,
        "rank": 1,
        "monitor": "val_loss",
        "mode": "min",
        "test_acc": pytest.approx(0.5),
        "test_acc_std": pytest.approx(0.01),
        "config": "steady",
    }
    assert table.attrs["left_out"] == 4
    assert "Left out 3 runs without a final best value" in caplog.text
    assert "Left out 1 run that trackstop did not make" in caplog.text


def test_folds_are_pooled_across_fingerprints_and_across_labels_if_asked(shelf):
    for fold, value in enumerate([0.1, 0.3]):
        shelf.add(value, params={"fold": fold}, fingerprint=f"f{fold}")
        shelf.add(value, params={"fold": fold}, dataset=f"fold-{fold}", monitor="f1", mode="max")
    assert sorted(ts.compare(shelf.name, over="fold")["n"]) == [1, 1, 2]
    pooled = ts.compare(shelf.name, over=["fold", "dataset"])
    assert (list(pooled["n"]), list(pooled["best_value"])) == ([2, 2], [0.2, 0.2])


def test_a_param_that_changes_with_the_seed_is_pointed_out(shelf):
    for seed in (0, 1):
        shelf.add(0.1, params={"seed": seed, "folder": f"runs/{seed}"})
    assert "No two runs share" in ts.compare(shelf.name, over="seed").attrs["notes"][0]
    assert list(ts.compare(shelf.name, over=["seed", "folder"])["n"]) == [2]


def test_metrics_are_those_of_the_best_check_and_replace_no_column(shelf):
    shelf.add(0.1, 0.2, metrics={"at_best/acc@5": 0.9, "acc@5": 0.7, "rank": 8})
    shelf.add(0.3)
    runs = ts.compare(shelf.name, metrics=["acc@5", "rank", "val_loss"])
    assert list(runs.iloc[0][["acc@5", "rank", "metrics.rank", "val_loss"]]) == [0.9, 1, 8, 0.1]
    assert pd.isna(runs["acc@5"][1])


@pytest.mark.parametrize("option", ["over", "metrics"])
def test_a_name_that_no_run_has_is_an_error(shelf, option):
    shelf.add(0.1, params={"seed": 1})
    with pytest.raises(ts.TrackstopError, match=r"No run .*'tpyo'"):
        ts.compare(shelf.name, **{option: "tpyo"})
    with pytest.raises(ValueError, match=f"{option}=3"):
        ts.compare(shelf.name, **{option: 3})


def test_runs_on_different_data_stay_in_one_table_that_says_so(shelf):
    shelf.add(0.2, fingerprint="a")
    shelf.add(0.3)
    assert "fingerprint" not in ts.compare(shelf.name)
    shelf.add(0.1, fingerprint="b")
    runs = ts.compare(shelf.name)
    assert (list(runs["rank"]), list(runs["fingerprint"][:2])) == ([1, 2, 3], ["b", "a"])
    assert "2 different sets of data" in runs.attrs["notes"][0]


def test_steps_get_a_column_and_the_x_axis(shelf, panels, tmp_path):
    shelf.add(0.5, 0.1, 0.2, stride=100)
    shelf.add(0.3, 0.4, stride=50, reason=None)
    assert list(ts.compare(shelf.name, plot=tmp_path / "a.png")["best_step"]) == [200, 50]
    drawn = [(curve.unit, curve.x) for curve in panels["val_loss (min)"]]
    assert drawn == [("step", [100, 200, 300]), ("step", [50, 100])]
    shelf.add(0.9)
    assert pd.isna(ts.compare(shelf.name, plot=tmp_path / "a.png")["best_step"][2])
    drawn = [(curve.unit, curve.x) for curve in panels["val_loss (min)"]]
    assert drawn == [("check", [0, 1, 2]), ("check", [0, 1]), ("check", [0])]


def test_the_plot_over_seeds_has_a_mean_and_a_spread_for_each_configuration(
    shelf, panels, tmp_path
):
    shelf.add(4.0, 2.0, 1.0, params={"seed": 0, "lr": 0.1, "optimizer.lr": 0.1})
    shelf.add(6.0, 2.0, params={"seed": 1, "lr": 0.1, "optimizer.lr": 0.1})
    shelf.add(9.0, params={"seed": 0, "lr": 0.5, "optimizer.lr": 0.5})
    ts.compare(shelf.name, over="seed", plot=tmp_path / "a.png")
    both, alone = panels["val_loss (min)"]
    assert (both.label, both.values, both.best_value) == ("lr=0.1", [5, 2], 1.5)
    assert (both.spread, alone.spread) == (pytest.approx([2**0.5, 0]), None)


def test_only_a_param_that_repeats_another_is_a_twin():
    keys = ["learning_rate", "optimizer.lr", "seed", "layers", "net.seed", "optimizer.momentum"]
    values = [("1e-3", "0.001", "1", "1", "1", "0.9"), ("0.01", "0.01", "2", "2", "2", "0")]
    runs = [dict(zip(keys, each, strict=True)) for each in values]
    assert without_twins(keys, runs) == ["learning_rate", "seed", "layers", "optimizer.momentum"]


def test_configurations_that_share_no_validation_data_get_a_note(shelf):
    def add(rate, fold, fingerprint):
        shelf.add(0.5, params={"lr": rate, "fold": fold}, fingerprint=fingerprint, register=False)

    add(0.1, 0, "a"), add(0.1, 1, "b"), add(0.2, 0, "a"), add(0.3, 0, None)
    assert ts.compare(shelf.name, over="fold").attrs["notes"] == []
    add(0.4, 0, "truncated")
    (note,) = ts.compare(shelf.name, over="fold").attrs["notes"]
    assert "validated on different data" in note


@pytest.mark.parametrize(
    ("step", "resumes", "values", "steps"),
    [
        (20, "0", [0.5, 0.1, 0.3], [10, 20, 20]),
        (10, "0", [0.5, 0.1, 0.3], None),
        (20, "1", [0.5, 0.3], [10, 20]),
    ],
)
def test_checks_that_share_a_step_are_all_drawn_and_replayed(
    shelf, client, panels, tmp_path, step, resumes, values, steps
):
    run_id = shelf.add(0.5, 0.1, stride=10, register=False)
    client.log_metric(run_id, "val_loss", 0.3, timestamp=1, step=step)
    client.set_tag(run_id, names.RESUMES, resumes)
    ts.compare(shelf.name, plot=tmp_path / "a.png")
    (drawn,) = panels["val_loss (min)"]
    assert (drawn.values, drawn.x) == (values, steps or [0, 1, 2])
    (replayed,) = read_mlflow(shelf.name).curves
    assert (replayed.values, replayed.steps) == (values, steps)
