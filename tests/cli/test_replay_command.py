import json

import pytest
from click.testing import CliRunner
from mlflow.entities import Metric
from support.registry import Shelf

from trackstop.cli import main
from trackstop.store import names

DIP = [2.0, 1.2, 1.3, 1.3, 1.3, 1.0, *[1.5] * 34]


def replay(*arguments):
    return CliRunner().invoke(main, ["replay", *map(str, arguments)], catch_exceptions=False)


def advice(*arguments):
    result = replay(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture
def add(client, name):
    experiment = client.create_experiment(name)

    def add(values, key="val_loss", stride=1, mode="min", reason="completed", dataset=None):
        tags = {names.MONITOR: key, names.MODE: mode, names.STOP_REASON: reason} if mode else {}
        tags |= {names.DATASET: dataset} if dataset else {}
        run_id = client.create_run(experiment, tags=tags).info.run_id
        points = [Metric(names.mlflow_key(key), v, i, i * stride) for i, v in enumerate(values)]
        client.log_batch(run_id, points)
        return run_id

    return add


def test_an_experiment_gives_a_table_a_recommendation_and_a_plot(add, name, tmp_path):
    for worse in range(3):
        add([-value - worse for value in DIP], key="acc@5 [bold]", mode="max")
    result = replay(name, "--plot", tmp_path / "front.png")
    assert "'acc@5 [bold]' (max): 3 runs, 120 checks recorded" in result.stdout
    assert "Recommended: stop=EarlyStopping(5)." in result.stdout
    assert "[EarlyStopping(20), Prune(1.0)]" in result.stdout
    assert "too early" not in result.stdout
    assert (tmp_path / "front.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_that_was_stopped_early_is_said_to_be(add, client):
    add(DIP)
    result = replay(add(DIP[:11], reason="patience"), "--tracking-uri", client.tracking_uri)
    assert "1 run, 11 checks" in result.stdout
    assert "No recommendation" in result.stdout
    assert "The run may have stopped too early" in result.stdout


@pytest.mark.parametrize("stride", [500, 0])
def test_runs_that_other_code_logged_are_read_in_order(add, name, stride):
    add(DIP, key="error", stride=stride, mode=None)
    assert "set --monitor to one of ['error']" in replay(name).stderr
    assert "needs a direction" in replay(name, "--monitor", "error").stderr
    found = advice(name, "--monitor", "error", "--mode", "min")
    assert (found["checks"], found["recommended"]["rule"]) == (40, "EarlyStopping(5)")


def test_runs_that_count_steps_are_read_in_order_and_told_in_steps(client, name):
    shelf = Shelf(client, name)
    shelf.add(*DIP, stride=500, reason="completed")
    found = advice(name)
    pick = found["recommended"]
    assert (found["steps"], pick["rule"], pick["steps"]) == (20_000, "EarlyStopping(5)", 5500)
    text = replay(name).stdout
    assert "40 checks recorded in 20,000 steps" in text
    assert "(5,500 of 20,000 steps)" in text
    shelf.add(*DIP, reason="completed")
    assert "steps" not in replay(name).stdout


def test_runs_that_are_not_comparable_are_not_mixed(add, name):
    add(DIP), add(DIP[:20], dataset="v2"), add(DIP, key="f1", mode="max")
    assert "set --monitor to one of ['f1', 'val_loss']" in replay(name).stderr
    loss = [name, "--monitor", "val_loss"]
    assert "set --dataset to one of ['', 'v2']" in replay(*loss).stderr
    assert "No run has the label 'v3'" in replay(*loss, "--dataset", "v3").stderr
    assert [advice(*loss, "--dataset", label)["checks"] for label in ("", "v2")] == [40, 20]


def test_each_csv_file_is_a_run(tmp_path):
    files = [tmp_path / "a.csv", tmp_path / "b.txt"]
    for file in files:
        file.write_text("epoch,val_loss\n" + "".join(f"{i},{v}\n" for i, v in enumerate(DIP)))
    assert advice(files[1])["recommended"]["checks"] == 11
    assert advice(*files)["recommended"]["checks"] == 22


def test_a_missing_source_is_named(add, name):
    for source, message in [
        ("absent.csv", "absent.csv"),
        (f"{name}-not", "There is no experiment"),
        ("0" * 32, "not found"),
        (name, "has no runs"),
    ]:
        result = replay(source)
        assert (result.exit_code, message in result.stderr) == (1, True), result.output
