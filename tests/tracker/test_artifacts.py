"""Files, tables, late params and tags: in the block and after it, through outages and resumes."""

import errno
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from matplotlib.figure import Figure
from PIL import Image
from support.delivered import folder_in
from support.proxy import Proxy, lose_answer, status
from support.scripted import curve, small_model, warnings_in

import trackstop as ts
from trackstop.journal.receipt import Receipt


class Crash(Exception):
    pass


def track(**options):
    return ts.track(small_model(), **{"progress": False, **options})


def rows(file):
    table = json.loads(file.read_text())
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("store", ["sqlite", "server", "offline"])
def test_each_kind_arrives_with_the_content_it_had(request, name, tmp_path, stored, store):
    client = request.getfixturevalue("remote" if store == "server" else "client")
    options = {"tracking_uri": client.tracking_uri, "directory": tmp_path / "data" / "runs"}
    (tmp_path / "data" / "in ner").mkdir(parents=True)
    (note := tmp_path / "data" / "in ner" / "é 100%.txt").write_text("before")
    figure, pixels = Figure(), np.zeros((2, 3, 3), np.uint8)
    figure.subplots().plot([1, 2])
    with track(experiment=name, offline=store == "offline", **options) as run:
        run.log_artifact(note)
        run.log_artifact(tmp_path / "data", "inputs")  # It holds the run's own folder too.
        note.write_text("after")
        run.log_figure(figure, "plots/line.png", save_kwargs={"dpi": 10})
        run.log_image(pixels, "array.png")
        pixels += 1
        run.log_image(torch.ones(3, 2, 5).bfloat16(), "tensor.png")
        run.log_text("first", "./note.txt")
        run.log_text("second\r\n", "note.txt")
        run.log_dict({"rate": np.float32(0.5), 1: torch.ones(2), "p": tmp_path}, "a.json")
        run.log_dict({"sizes": (1, 2)}, "a.yaml")
        run.log_params({"data": {"rows": 9}, "hf_token": "hf_abcdefgh12345678"})
        run.set_tags({"phase": "one"})
        run.set_tags({"phase": "two"})
        run.check(val_loss=1.0)
    if store == "offline":
        assert (run.id, run.url) == (None, None)
        ts.sync(options["directory"])
    (found,) = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    files = stored(client, found.info.run_id)
    assert sorted(files) == [
        *("a.json", "a.yaml", "array.png", "inputs/data/in ner/é 100%.txt", "note.txt"),
        *("plots/line.png", "tensor.png", "é 100%.txt"),
    ]
    assert files["é 100%.txt"].read_text() == "before"
    assert files["note.txt"].read_bytes() == b"second\r\n"
    assert Image.open(files["plots/line.png"]).size == (64, 48)
    assert np.array_equal(Image.open(files["array.png"]), np.zeros((2, 3, 3)))
    assert np.array_equal(Image.open(files["tensor.png"]), np.full((2, 5, 3), 255))
    assert json.loads(files["a.json"].read_text()) == {"rate": 0.5, "1": [1, 1], "p": str(tmp_path)}
    assert yaml.safe_load(files["a.yaml"].read_text()) == {"sizes": [1, 2]}
    assert {"data.rows": "9", "hf_token": "***"}.items() <= found.data.params.items()
    assert (found.data.tags["phase"], found.info.status) == ("two", "FINISHED")
    assert not folder_in(options["directory"]).artifacts.exists()


@pytest.mark.parametrize(
    "path",
    [
        *("../up.txt", "a/../../up.txt", "/etc/up.txt", "a/%2e%2e/%252e%252e/up.txt", "C:/up.txt"),
        *("..\\up.txt", "a#b.txt", "a\nb", "", ".", "folder/", "x" * 300, "s3://bucket/a"),
        *("checkpoint/best.safetensors", "checkpoint", "trackstop/packages.txt"),
        *("taken.txt/below.txt", "taken"),
    ],
)
def test_a_path_that_is_not_the_users_to_write_is_refused(offline, tmp_path, path):
    with track(**offline) as run:
        run.log_text("", "taken.txt")
        run.log_text("", "taken/a.txt")
        with pytest.raises(ValueError, match=r"pass |choose another path"):
            run.log_text("escaped", path)
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"escaped" in f.read_bytes()]


def test_bad_contents_are_refused_and_leave_nothing(offline, tmp_path):
    with track(**offline) as run:
        before = sorted(folder_in(offline["directory"]).artifacts.iterdir())
        for call, error, words in [
            (lambda: run.log_artifact(tmp_path / "absent"), FileNotFoundError, "absent"),
            (lambda: run.log_artifact(__file__, "../up"), ValueError, "artifact_path"),
            (lambda: run.log_figure(Figure().subplots(), "a.png"), TypeError, r"ax\.figure"),
            (lambda: run.log_figure(Figure(), "a"), ValueError, "format"),
            (lambda: run.log_image(torch.ones(2, 3, 8, 8), "a.png"), ValueError, "shape"),
            (lambda: run.log_image(np.full((2, 2), 300), "a.png"), ValueError, "0 to 255"),
            (lambda: run.log_text(b"bytes", "a.txt"), ValueError, "a string"),
            (lambda: run.log_table({"a": [1]}, "a.csv"), ValueError, r"\.json or \.parquet"),
            (lambda: run.log_table({"a": [1], "b": [1, 2]}, "a.json"), ValueError, "same length"),
            (lambda: run.set_tags({"trackstop.best_value": 0}), ValueError, "trackstop's"),
        ]:
            with pytest.raises(error, match=words):
                call()
        assert sorted(folder_in(offline["directory"]).artifacts.iterdir()) == before
    with pytest.raises(ts.TrackstopError, match=r"with ts\.track"):
        track(**offline).log_text("early", "a.txt")


def test_a_changed_param_is_an_error_at_the_call(client, name, tmp_path):
    with track(experiment=name, params={"seed": 1}, directory=tmp_path) as run:
        run.log_params({"seed": 1, "mode": "train", "max_steps": 5})
        for changed in ({"new": 1, "seed": 2}, {"max_steps": 6}, {"mode": "test"}):
            with pytest.raises(ts.TrackstopError, match="cannot become"):
                run.log_params(changed)
    with pytest.raises(ts.TrackstopError, match="'max_steps' is '5'"):
        run.log_params({"max_steps": 7})
    params = client.get_run(run.id).data.params
    assert (params["seed"], params["mode"], params["params.mode"]) == ("1", "min", "train")
    assert "new" not in params
    assert not folder_in(tmp_path).is_pending()


def test_tables_are_appended_to_and_read_by_mlflow(client, name, stored):
    with track(experiment=name) as run:
        for file in ("t/rows.json", "rows.parquet"):
            run.log_table({"id": ["007", "8"], "p": torch.tensor([0.5, 1.0])}, file)
            until(lambda file=file: file in stored(client, run.id))
            run.log_table(pd.DataFrame({"id": [9], "p": [1e-12]}), file)
            run.log_table({"id": "x", "more": True}, file)
        run.log_table([{"picture": Image.new("RGB", (512, 8))}], "pictures.json")
    files = stored(client, run.id)
    assert rows(files["t/rows.json"]) == [
        {"id": "007", "p": 0.5, "more": None},
        {"id": "8", "p": 1, "more": None},
        {"id": 9, "p": 1e-12, "more": None},
        {"id": "x", "p": None, "more": True},
    ]
    assert list(pd.read_parquet(files["rows.parquet"])["id"]) == ["007", "8", "9", "x"]
    experiment_id = client.get_run(run.id).info.experiment_id
    assert len(client.load_table(experiment_id, "t/rows.json")) == 4
    ((cell,),) = (row.values() for row in rows(files["pictures.json"]))
    assert Image.open(files[cell["filepath"]]).size == (512, 8)
    assert Image.open(files[cell["compressed_filepath"]]).size == (256, 4)


@pytest.mark.parametrize("is_offline", [False, True])
def test_after_a_resume_everything_is_there_once(client, name, tmp_path, stored, is_offline):
    options = {"experiment": name, "resume": "k", "directory": tmp_path, "offline": is_offline}
    for limit, crash_at in ((4, 0), (4, 2), (5, None)):
        with suppress(Crash), track(tracking_uri=client.tracking_uri, **options) as run:
            run.log_params({"rows": 9, "max_epochs": limit})
            run.log_table({"epoch": [-1]}, "rows.json")
            for epoch in run.epochs(limit):
                run.log_table({"epoch": [epoch, epoch]}, "rows.json")
                run.log_text(f"limit {limit}", f"epochs/{epoch}.txt")
                if epoch == crash_at:
                    raise Crash
                run.check(val_loss=1.0)
    ts.sync(tmp_path)
    (found,) = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    files = stored(client, found.info.run_id)
    assert [row["epoch"] for row in rows(files["rows.json"])] == [-1, *sorted([*range(5)] * 2)]
    assert [files[f"epochs/{epoch}.txt"].read_text()[-1] for epoch in range(5)] == list("44555")
    assert found.data.tags["trackstop.changed.max_epochs"] == "4 -> 5"


def test_a_plain_loop_resumes_with_the_rows_before_and_after_its_check(client, name, stored):
    for crash_at in (1, 3, None):
        with suppress(Crash), track(experiment=name, resume=name) as run:
            for epoch in range(run.epoch, 5):
                run.log_table({"epoch": [epoch]}, "before.json")
                if epoch == crash_at:
                    raise Crash
                run.check(val_loss=1.0)
                run.log_table({"epoch": [epoch]}, "after.json")
    files = stored(client, run.id)
    for file in ("before.json", "after.json"):
        assert [row["epoch"] for row in rows(files[file])] == [0, 1, 2, 3, 4]


def test_threads_lose_no_rows_of_one_table(client, name, stored):
    with track(experiment=name) as run, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: run.log_table({"n": [n]}, "rows.json"), range(20)))
    assert sorted(row["n"] for row in rows(stored(client, run.id)["rows.json"])) == [*range(20)]


def test_lost_answers_and_an_outage_double_and_lose_nothing(server, remote, name, tmp_path, stored):
    with Proxy(server) as proxy:
        proxy.inject(lose_answer, on="PUT .*rows.json", times=3)
        with track(experiment=name, tracking_uri=proxy.url, directory=tmp_path) as run:
            run.log_table({"n": [0]}, "rows.json")
            until(lambda: "rows.json" in stored(remote, run.id))
            with proxy.inject(status(503), on="mlflow-artifacts"):
                for n in range(1, 4):
                    run.log_table({"n": [n]}, "rows.json")
                    run.log_text(str(n), "last.txt")
                    run.check(val_loss=n)
                    # Metrics do not wait for the files.
                    until(lambda n=n: len(curve(remote, run.id, "val_loss")) == n)
    files = stored(remote, run.id)
    assert [row["n"] for row in rows(files["rows.json"])] == [0, 1, 2, 3]
    assert (files["last.txt"].read_text(), run.result.synced) == ("3", True)
    experiment_id = remote.get_run(run.id).info.experiment_id
    assert run.url == f"{proxy.url}/#/experiments/{experiment_id}/runs/{run.id}"


def test_calls_after_the_block_add_to_the_run_and_leave_its_ending(client, name, tmp_path, stored):
    model = small_model().eval()
    options = {"experiment": name, "register": name, "directory": tmp_path, "progress": False}
    with ts.track(model, tags={"phase": "start"}, **options) as run:
        model(torch.zeros(2, 3))
        run.check(val_loss=1.0, accuracy=0.5)
        run.log_table({"n": [0]}, "rows.json")
        run.set_tags({"phase": "trained"})
    ended = client.get_run(run.id).info.end_time
    run.summary(accuracy=0.9, test_loss=2.0)
    run.log_table({"n": [1]}, "rows.json")
    run.log_text("report", "report.txt")
    run.log_params({"test_rows": 3})
    found, files = client.get_run(run.id), stored(client, run.id)
    assert (found.info.status, found.info.end_time) == ("FINISHED", ended)
    assert {"accuracy": 0.5, "accuracy.summary": 0.9}.items() <= found.data.metrics.items()
    assert (found.data.tags["phase"], found.data.params["test_rows"]) == ("trained", "3")
    assert (len(rows(files["rows.json"])), files["report.txt"].read_text()) == (2, "report")
    assert len(client.search_model_versions(f"name = '{name}'")) == 1
    folder = folder_in(tmp_path)
    assert not (folder.is_pending() or folder.journal.exists() or folder.artifacts.exists())


def test_calls_after_the_block_wait_on_disk_through_an_outage(
    server, remote, name, tmp_path, stored, caplog
):
    with Proxy(server) as proxy:
        with track(experiment=name, tracking_uri=proxy.url, directory=tmp_path, timeout=3) as run:
            run.check(val_loss=1.0)
        with proxy.refusing():
            run.log_text("one", "one.txt")
            run.summary(test_loss=2.0)
        assert any("does not have all" in warning for warning in warnings_in(caplog))
        ts.sync(tmp_path)
    assert list(stored(remote, run.id)) == ["one.txt"]
    assert remote.get_run(run.id).data.metrics["test_loss"] == 2


def test_a_call_after_the_folder_is_deleted_leaves_the_run_finished(client, name, tmp_path, caplog):
    with track(experiment=name, directory=tmp_path / "runs") as run:
        run.check(val_loss=1.0)
    (tmp_path / "runs").rename(tmp_path / "gone")
    run.summary(test_loss=2.0)
    assert "has been deleted" in warnings_in(caplog)[0]
    assert client.get_run(run.result.run_id).info.status == "FINISHED"
    assert not list((tmp_path / "runs").rglob("journal*"))


def test_the_id_is_waited_for_once(server, name, tmp_path, monkeypatch):
    options = {"experiment": name, "directory": tmp_path, "timeout": 0.5, "strict": False}
    with Proxy(server) as proxy, proxy.refusing(), track(tracking_uri=proxy.url, **options) as run:
        assert run.id is None
        monkeypatch.setattr("trackstop.shipper.client._POLL_SECONDS", "no second wait")
        assert run.url is None


def test_a_damaged_copy_costs_that_file_alone(client, name, offline, stored, caplog):
    with track(experiment=name, **offline) as run:
        for file in ("a.txt", "b.txt", "c.txt"):
            run.log_text("whole", file)
        run.check(val_loss=1.0)
    next(offline["directory"].rglob("a.txt")).write_text("")
    shutil.rmtree(next(offline["directory"].rglob("b.txt")).parent)
    ts.sync(offline["directory"], tracking_uri=client.tracking_uri)
    (found,) = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    assert (list(stored(client, found.info.run_id)), found.info.status) == (["c.txt"], "FINISHED")
    assert any("['a.txt', 'b.txt'] are damaged or gone" in each for each in warnings_in(caplog))


def test_copies_are_deleted_once_they_are_uploaded_and_take_room(name, tmp_path, monkeypatch):
    monkeypatch.setattr("trackstop.run.artifacts.staging._BYTES_BEFORE_CLEARING", 10)
    with track(experiment=name, directory=tmp_path) as run:
        run.log_text("x" * 20, "old.txt")
        folder = folder_in(tmp_path)
        number = int(next(folder.artifacts.rglob("old.txt")).parent.name)
        until(lambda: Receipt.load(folder.receipt).has_artifact(number))
        run.log_text("x", "new.txt")
        assert [file.name for file in folder.artifacts.rglob("*.txt")] == ["new.txt"]


def test_a_full_disk_costs_the_file_and_not_the_training(offline, caplog):
    class Large:
        def savefig(self, file):
            file.write_text("half")
            raise OSError(errno.ENOSPC, "No space left on device")

    with track(**offline) as run:
        run.log_figure(Large(), "large.png")
    assert "'large.png' is not logged" in warnings_in(caplog)[0]
    assert not list(offline["directory"].rglob("large.png"))
