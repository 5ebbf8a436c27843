import pandas as pd
import pytest
from support.registry import Shelf

import trackstop as ts
from trackstop.reports import figure, ranking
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


def test_plots_each_group_in_a_panel_of_its_own(shelf, tmp_path, monkeypatch):
    shelf.add(0.5, 0.2, 0.9, name="A")
    shelf.add(0.5, float("inf"), name="_$B$")
    shelf.add(0.7, name="C", monitor="F1 (macro)", mode="max")
    seen, draw = {}, figure.draw_overlay
    monkeypatch.setattr(figure, "draw_overlay", lambda p, file: (seen.update(p), draw(p, file)))
    ts.compare(shelf.name, plot=tmp_path / "plot.png")
    assert {title: [c.values for c in curves] for title, curves in seen.items()} == {
        "val_loss (min)": [[0.5, 0.2, 0.9], [0.5, float("inf")]],
        "F1 (macro) (max)": [[0.7]],
    }
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
