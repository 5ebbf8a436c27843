import csv
import io
import json
import os
import socket

import pytest
from click.testing import CliRunner
from support.registry import Shelf

from trackstop.cli import main


@pytest.fixture
def shelf(client, name):
    return Shelf(client, name)


def trackstop(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_the_table_keeps_groups_apart_and_marks_unfinished_runs(shelf):
    shelf.add(0.5, 0.2, 0.9, name="A", params={"hidden": 8})
    shelf.add(0.3, name="B", params={"hidden": 16}, reason=None)
    shelf.add(0.1, name="C", dataset="easy")
    lines = [" ".join(line.split()) for line in trackstop("compare", shelf.name).stdout.split("\n")]
    assert [line for line in lines if line and line[0] not in "#─"] == [
        "2 groups of runs, which cannot be ranked against each other.",
        "val_loss (min)",
        "1 A 0.2 1 patience 1 hidden=8",
        "2 B 0.3 0 running - hidden=16",
        "val_loss (min) on 'easy'",
        "1 C 0.1 0 patience 2",
    ]
    assert "the best 1 of 2 runs" in trackstop("compare", shelf.name, "--top", "1").stdout


def test_markup_and_escapes_in_the_table_stay_text(shelf):
    shelf.add(0.1, name="[/bold]:smile:\x1b[2J", monitor="[red]loss")
    table = trackstop("compare", shelf.name).stdout
    assert "[/bold]:smile:\\x1b[2J" in table
    assert "[red]loss (min)" in table


def test_json_has_null_for_what_is_missing(shelf):
    shelf.add(0.1)
    shelf.add(reason="non_finite", status="FAILED")
    text = trackstop("compare", shelf.name, "--json").stdout
    rows = json.loads(text, parse_constant=pytest.fail)
    assert [(row["best_value"], row["version"]) for row in rows] == [(0.1, 1), (None, None)]
    assert '"version": 1,' in text


def test_csv_holds_no_formula_and_keeps_numbers(shelf):
    params = {"a": " @SUM(A1)", "b": "-1e-3", "-c": "+x", "d": "x\r=1"}
    shelf.add(-0.5, name="=1+1", params=params)
    shelf.add(0.5)
    row = next(csv.DictReader(io.StringIO(trackstop("compare", shelf.name, "--csv").stdout)))
    assert (row["name"], row["a"], row["'-c"]) == ("'=1+1", "' @SUM(A1)", "'+x")
    assert (row["best_value"], row["b"], row["d"]) == ("-0.5", "-1e-3", "x\r=1")


def test_a_plot_leaves_standard_output_to_the_result(shelf, tmp_path):
    shelf.add(0.5, 0.1)
    result = trackstop("compare", shelf.name, "--json", "--plot", str(tmp_path / "curves.svg"))
    assert len(json.loads(result.stdout)) == 1
    assert "<svg" in (tmp_path / "curves.svg").read_text()


def test_exit_codes_tell_promoted_unchanged_and_error_apart(shelf):
    shelf.add(0.5)
    shelf.add(0.4)
    commands = [
        (("promote", shelf.name, "--version", "1"), 0),
        (("rollback", shelf.name), 3),
        (("promote", shelf.name, "--min-gain", "0.2"), 3),
        (("promote", shelf.name, "--dry-run"), 0),
        (("promote", shelf.name), 0),
        (("promote", shelf.name), 3),
        (("promote", "tpyo"), 1),
        (("promote", shelf.name, "--alias", "latest"), 1),
        (("compare", "tpyo"), 1),
        (("compare", shelf.name, "--json", "--csv"), 2),
    ]
    assert [(command, trackstop(*command).exit_code) for command, _ in commands] == commands
    outcome = json.loads(trackstop("rollback", shelf.name, "--json").stdout)
    assert (outcome["promoted"], outcome["version"], outcome["previous"]) == (True, 1, 2)


def test_a_server_that_is_down_is_an_error_without_the_password(monkeypatch):
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", raising=False)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        uri = f"http://ann:hunter2@127.0.0.1:{deaf.getsockname()[1]}"
        result = trackstop("promote", "model", "--tracking-uri", uri)
    assert result.exit_code == 1
    assert "The request to MLflow failed" in result.stderr
    assert "hunter2" not in result.output
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ
