"""MLflow's own calls in the block, and runs of the script's own around it or in it."""

import json
import os
import threading
from contextlib import ExitStack
from unittest.mock import Mock

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from mlflow import log_metric
from support.delivered import folder_in
from support.scripted import curve, python, small_model, warnings_in

import trackstop as ts
from trackstop.run import surroundings


@pytest.fixture(autouse=True)
def _nothing_left_open(client):
    originals = mlflow.active_run, mlflow.tracking.fluent.MlflowClient, mlflow.get_tracking_uri()
    yield
    assert mlflow.active_run() is None
    now = mlflow.active_run, mlflow.tracking.fluent.MlflowClient, mlflow.get_tracking_uri()
    assert (now, os.environ.get("MLFLOW_TRACKING_URI")) == (originals, None)


def track(**options):
    return ts.track(small_model(), **{"progress": False, **options})


def runs_in(client, name):
    return client.search_runs([client.get_experiment_by_name(name).experiment_id])


def count_runs(client):
    everywhere = [each.experiment_id for each in client.search_experiments()]
    return len(client.search_runs(everywhere))


@pytest.mark.parametrize("is_offline", [False, True])
def test_they_land_in_the_run_on_its_store(client, remote, name, tmp_path, stored, is_offline):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "a.txt").write_text("a")
    before, runs = count_runs(client), tmp_path / "runs"
    options = {"tracking_uri": remote.tracking_uri, "directory": runs, "offline": is_offline}
    with track(experiment=name, **options) as run:
        log_metric("loss", torch.tensor(2.0), step=5)  # Imported before the block.
        mlflow.log_metrics({"loss": 1, "acc": 0.5}, step=7, synchronous=False).wait()
        assert mlflow.log_param("width", 3) == 3
        mlflow.log_params({"password": "hunter22"})
        mlflow.set_tags({"a": 1})
        worker = threading.Thread(target=mlflow.set_tag, args=["b", 2])
        worker.start()
        worker.join()
        mlflow.log_figure(Figure(), "figure.png")
        mlflow.log_image(np.zeros((2, 2), np.uint8), key="sample", step=1)
        mlflow.log_dict({"a": 1}, "a.json")
        mlflow.log_artifact(tmp_path / "folder")
        mlflow.log_artifacts(tmp_path / "folder", "flat")
        mlflow.log_table({"n": [1]}, "rows.json")
        run.log_table({"n": [2]}, "rows.json")
        mlflow.log_input(mlflow.data.from_pandas(pd.DataFrame({"a": [1.0]}), name="rows"), "train")
        with pytest.raises(ts.TrackstopError, match="cannot become"):
            mlflow.log_param("width", 4)
        assert (mlflow.active_run() is None) == is_offline
    ts.sync(runs)
    (found,) = runs_in(remote, name)
    files = stored(remote, found.info.run_id)
    assert curve(remote, found.info.run_id, "loss") == [(5, 2), (7, 1)]
    assert {"width": "3", "password": "***"}.items() <= found.data.params.items()
    assert {"a": "1", "b": "2", "mlflow.loggedImages": "True"}.items() <= found.data.tags.items()
    assert {"figure.png", "a.json", "folder/a.txt", "flat/a.txt"} <= files.keys()
    assert len([path for path in files if path.startswith("images/sample+step+1+")]) == 2
    assert json.loads(files["rows.json"].read_text())["data"] == [[1], [2]]
    assert [each.dataset.name for each in found.inputs.dataset_inputs] == ["rows"]
    assert count_runs(client) == before


def test_calls_that_need_the_store_get_the_true_run(client, remote, name):
    before = count_runs(client)
    with track(experiment=name, tracking_uri=remote.tracking_uri, params={"seed": 1}) as run:
        info = mlflow.pyfunc.log_model(name="own", python_model=lambda x: x, pip_requirements=[])
        assert mlflow.active_run().info.run_id == run.id
        assert run.id in mlflow.get_artifact_uri("a")
        mlflow.set_tag("doomed", 1)
        mlflow.delete_tag("doomed")
        mlflow.log_metric("score", 1, model_id=info.model_id)
    model = remote.get_logged_model(info.model_id)
    assert (model.source_run_id, model.params["seed"], model.metrics[0].key) == (
        run.id,
        "1",
        "score",
    )
    assert "doomed" not in remote.get_run(run.id).data.tags
    assert count_runs(client) == before


def test_the_runs_id_and_place_are_waited_for_once(client, name, monkeypatch):
    with track(experiment=name) as run:
        first = mlflow.active_run().info
        monkeypatch.setattr("trackstop.shipper.client.ShipperClient.await_records", "no wait")
        assert mlflow.active_run().info.run_id == run.id
        assert mlflow.get_artifact_uri("a") == f"{first.artifact_uri}/a"


def test_a_datasets_login_is_masked(offline):
    uri = "https://me:hunter22@127.0.0.1/rows.csv"
    data = mlflow.data.from_pandas(pd.DataFrame({"a": [1.0]}), source=uri, name=uri)
    with track(**offline):
        mlflow.log_input(data, "train", tags={"password": "hunter22"})
    journal = folder_in(offline["directory"]).journal.read_text()
    assert '"https://127.0.0.1/rows.csv"' in journal
    assert "hunter22" not in journal


def test_offline_a_call_that_needs_the_store_says_so(offline):
    with track(**offline), pytest.raises(ts.TrackstopError, match="the run is offline"):
        mlflow.delete_tag("a")


def test_a_run_that_the_script_starts_in_the_block_takes_its_own_calls(client, name):
    with track(experiment=name) as run:
        with mlflow.start_run() as own:
            mlflow.log_param("whose", "own")
            assert mlflow.active_run() is own
        mlflow.log_param("whose", "tracked")
    assert client.get_run(own.info.run_id).data.params == {"whose": "own"}
    assert client.get_run(run.id).data.params["whose"] == "tracked"


def test_ending_the_active_run_leaves_the_tracked_one_to_its_block(client, name):
    before = count_runs(client)
    with track(experiment=name) as run:
        with mlflow.active_run() or mlflow.start_run():
            mlflow.set_tag("before", 1)
        mlflow.end_run("FAILED")
        assert mlflow.active_run() is None
        mlflow.set_tag("after", 2)
        assert mlflow.active_run().info.status == "RUNNING"
    assert {"before": "1", "after": "2"}.items() <= client.get_run(run.id).data.tags.items()
    assert count_runs(client) == before + 1


def test_each_trial_of_a_sweep_keeps_its_own_also_in_threads(client, name, stored):
    all_open = threading.Barrier(2)

    def trial(number):
        with track(experiment=name, name=str(number)) as run:
            all_open.wait(60)
            mlflow.log_text("", f"{number}.txt")
            all_open.wait(60)
            run.check(val_loss=number)

    threads = [threading.Thread(target=trial, args=[number]) for number in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    found = {
        each.info.run_name: list(stored(client, each.info.run_id)) for each in runs_in(client, name)
    }
    assert found == {"0": ["0.txt"], "1": ["1.txt"]}


def test_an_active_run_of_another_experiment_is_not_adopted(client, name, caplog):
    with mlflow.start_run() as outer:
        for _ in range(2):
            with track(experiment=name) as run:
                mlflow.log_param("whose", "tracked")
                run.check(val_loss=1.0)
        mlflow.log_param("whose", "outer")
    for found in runs_in(client, name):
        assert (found.info.status, found.data.params["whose"]) == ("FINISHED", "tracked")
        assert "mlflow.parentRunId" not in found.data.tags
        assert "mlflow.source.name" in found.data.tags
    assert len(runs_in(client, name)) == 2
    assert client.get_run(outer.info.run_id).data.params == {"whose": "outer"}
    assert "leave experiment= out" in warnings_in(caplog)[0]


def test_another_rank_drops_its_calls_unless_it_has_a_run_of_its_own(client):
    logbook, before = Mock(), count_runs(client)
    with ExitStack() as hooks:
        surroundings.attach(None, Mock(), logbook, hooks, has_block=True)
        mlflow.log_metric("loss", 1.0)
    with mlflow.start_run() as own, ExitStack() as hooks:
        surroundings.attach(None, Mock(), logbook, hooks, has_block=True)
        mlflow.log_metric("loss", 2.0)
    assert curve(client, own.info.run_id, "loss") == [(0, 2)]
    assert count_runs(client) == before + 1


def test_an_adopted_run_keeps_the_rows_that_its_table_had(client, name, stored):
    with mlflow.start_run(experiment_id=client.create_experiment(name)) as outer:
        mlflow.log_table({"n": [0]}, "rows.json")
        with track(experiment=name) as run:
            mlflow.log_table({"n": [1]}, "rows.json")
        run.log_table({"n": [2]}, "rows.json")
        with track(nested=True) as child:
            mlflow.set_tag("whose", "child")
    assert run.id == outer.info.run_id
    assert json.loads(stored(client, run.id)["rows.json"].read_text())["data"] == [[0], [1], [2]]
    assert client.get_run(child.id).data.tags["whose"] == "child"


def test_mlflow_may_be_imported_in_the_block_and_is_not_otherwise(client, name, home, stored):
    source = """
        import sys, torch, trackstop as ts
        with ts.track(torch.nn.Linear(1, 1), experiment=sys.argv[1]) as run:
            run.log_text("", "own.txt")
            assert run.id and "mlflow" not in sys.modules
            from mlflow import log_text
            log_text("", "late.txt")
        print(run.id)
    """
    run_id = python(source, name, cwd=home).stdout.strip()
    assert sorted(stored(client, run_id)) == [
        "checkpoint/last/last.safetensors",
        "late.txt",
        "own.txt",
    ]


def test_a_rename_in_mlflow_costs_only_the_routing(offline, monkeypatch, caplog):
    monkeypatch.delattr("mlflow.tracking.fluent._get_or_start_run")
    with track(**offline) as run:
        run.check(val_loss=1.0)
    assert "open a run of their own" in warnings_in(caplog)[0]
    assert run.result.best_value == 1
