import csv
import io
import json
import os
import socket
import sys

import pytest
from click.testing import CliRunner
from support.registry import Shelf, model_files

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


def squeezed(text):
    return [" ".join(line.split()) for line in text.splitlines() if line and line[0] != "─"]


def test_the_table_over_seeds_has_metrics_no_twins_and_counts_what_it_left_out(shelf, client):
    for rate, seed, value in [(0.1, 0, 0.25), (0.1, 1, 0.75), (0.2, 0, 0.9)]:
        params = {"lr": rate, "optimizer.lr": rate, "seed": seed}
        shelf.add(value, params=params, metrics={"a": 1, "b": 2})
    client.create_run(shelf.experiment_id)
    command = ["compare", shelf.name, "--over", "seed", "--metrics", "a,b"]
    assert squeezed(trackstop(*command).stdout) == [
        "val_loss (min)",
        "# mean std n a a_std b b_std params",
        "1 0.5 0.35355 2 1 0 2 0 lr=0.1",
        "2 0.9 - 1 1 - 2 - lr=0.2",
        "Left out 1 run that trackstop did not make.",
    ]
    result = trackstop(*command, "--json")
    assert [row["std"] is None for row in json.loads(result.stdout)] == [False, True]
    assert "Left out 1 run" in result.stderr


def test_the_table_shows_steps_and_differing_fingerprints(shelf):
    shelf.add(0.1, name="A", stride=500, fingerprint="a" * 32)
    shelf.add(0.2, name="B", fingerprint="b" * 32)
    lines = squeezed(trackstop("compare", shelf.name).stdout)
    assert lines[1:3] == [
        "# run best epoch step reason version fingerprint params",
        "1 A 0.1 0 500 patience 1 aaaaaaaa",
    ]
    assert "2 different sets of data" in lines[-1]


@pytest.mark.parametrize("place", ["nightly_scores", "nightly_scores.py"])
def test_scores_that_cannot_be_compared_exit_with_4_until_they_are_evaluated(
    shelf, client, tmp_path, monkeypatch, place
):
    (tmp_path / "nightly_scores.py").write_text(
        "def score(model):\n"
        "    print('scoring')\n"
        "    return {'val_loss': model.predict([0]), 'recall': model.predict([0]).mean()}\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    shelf.add(0.5, fingerprint="a", source=model_files(tmp_path / "1", [2] * 20))
    trackstop("promote", shelf.name)
    shelf.add(0.9, fingerprint="b", source=model_files(tmp_path / "2", [1] * 20))
    evaluate = ("--evaluate", f"{place}:score")
    commands = [
        ((), 4),
        (("--dry-run",), 4),
        (("--evaluate", place), 2),
        (("--evaluate", f"{place}:tpyo"), 1),
        (("--evaluate", f"no_{place}:score"), 1),
        ((*evaluate, "--may-fall", "recall"), 2),
        ((*evaluate, "--may-fall", "recall=0.5"), 3),
    ]
    codes = [(each, trackstop("promote", shelf.name, *each).exit_code) for each, _ in commands]
    assert codes == commands
    outcome = json.loads(trackstop("promote", shelf.name, *evaluate, "--json").stdout)
    assert (outcome["verdict"], outcome["version"], outcome["interval"]) == ("promoted", 2, [1, 1])


def test_the_history_is_a_table_in_which_a_reason_stays_text(shelf, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "ann")
    assert "never had a holder" in trackstop("history", shelf.name).stdout
    shelf.add(0.4), shelf.add(0.5)
    trackstop("promote", shelf.name)
    trackstop("promote", shelf.name, "--version", "2", "--force", "--reason", "[red]fix\x1b[2J")
    codes = [trackstop("rollback", shelf.name, "--to", "1").exit_code for _ in range(2)]
    assert (codes, shelf.holder()) == ([0, 3], 1)
    client.set_registered_model_alias(shelf.name, "champion", "2")
    header, *rows = squeezed(trackstop("history", shelf.name).stdout)
    assert header == "when (UTC) who what version score why"
    assert [row.split(maxsplit=2)[2].partition(" @")[0] for row in rows[:3]] == [
        "ann promote - > 1 0.4",
        "ann force 1 > 2 0.5 [red]fix\\x1b[2J |",
        "ann rollback 2 > 1 0.4",
    ]
    assert rows[3].startswith("- - by hand 1 > 2")
    moves = json.loads(trackstop("history", shelf.name, "--json").stdout)
    assert (moves[0]["when"][-6:], moves[3]["when"], moves[3]["version"]) == ("+00:00", None, 2)


def test_clean_only_lists_unless_told_yes(shelf, client):
    for value in (0.1, 0.2, 0.3):
        shelf.add(value)
    trackstop("promote", shelf.name)
    assert trackstop("clean", shelf.name).exit_code == 2
    assert trackstop("clean", shelf.name, "--keep", "1").stdout.splitlines() == [
        "Keeping version 1: it holds @champion.",
        "Would delete version 2.",
        "Nothing was changed. Pass --yes to delete these 1.",
    ]
    assert "Deleted version 2." in trackstop("clean", shelf.name, "--keep", "1", "--yes").stdout
    left = json.loads(trackstop("clean", shelf.name, "--keep", "0", "--json").stdout)
    assert [(each["version"], each["deleted"]) for each in left] == [(1, False), (3, False)]
