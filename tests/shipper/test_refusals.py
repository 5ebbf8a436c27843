"""What a server will not take: mapped beforehand, set aside, or said at once with its fix."""

import json
import math
import re
import shlex

import mlflow.cli
import pytest
import torch
from click.testing import CliRunner
from support import proxy as faults
from support.delivered import assert_whole, folder_in, is_caught_up, points, runs, train
from support.servers import wait_for

import trackstop as ts
from trackstop.shipper import processes
from trackstop.store import names

FOR_EVER = 3600  # With this timeout, a test ends only if exit sees that waiting is of no use.


def note(client, run_id, file, folder):
    with open(client.download_artifacts(run_id, f"trackstop/{file}", str(folder))) as opened:
        return opened.read()


def test_what_breaks_mlflows_limits_is_mapped(via, remote, name, warned, tmp_path):
    params = {f"p{i}": i for i in range(250)} | {"long": "x" * 10_000, "k" * 300: 1, "a=b": "\0"}
    keys = ["acc@5", "acc 5", "acc_5", "acc(5)", "F1 (macro)", "m" * 300, "m" * 301, "/a//b/", ".."]
    model, tags = torch.nn.Linear(2, 1), {"t+": "y" * 9000}
    with ts.track(model, experiment=name, params=params, tags=tags, progress=False, **via) as run:
        run.log(val_loss=7.0)
        run.check({key: index for index, key in enumerate(keys)}, val_loss=1.0, epoch=9)
    data = remote.get_run(run.result.run_id).data
    originals = json.loads(note(remote, run.result.run_id, "originals.json", tmp_path))
    restored = {
        originals["params"].get(key, {}).get("key", key): (
            originals["params"].get(key, {}).get("value", value)
        )
        for key, value in data.params.items()
    }
    assert restored.items() >= {key: str(value) for key, value in params.items()}.items()
    assert [data.metrics[names.mlflow_key(key)] for key in keys] == list(range(len(keys)))
    assert originals["metrics"][names.mlflow_key("F1 (macro)")] == {"key": "F1 (macro)"}
    assert originals["tags"][names.mlflow_key("t+")]["value"] == tags["t+"]
    clashes = {"val_loss": 1, "val_loss.log": 7, "epoch": 0, "epoch.check": 9}
    assert data.metrics.items() >= clashes.items()
    assert len(warned()) == 1
    assert names.REFUSED not in data.tags


def test_refused_records_are_set_aside_and_block_nothing(
    proxy, via, remote, name, warned, tmp_path
):
    proxy.inject(faults.refuse_record(re.compile(rb'"banned"|"NaN"|: 666\.0')), on="log-batch")
    with ts.track(torch.nn.Linear(2, 1), experiment=name, progress=False, **via) as run:
        for step in range(1000):
            run.log(kept=math.nan if step < 20 else step, banned=-1.0)
        run.check(val_loss=1.0)
    assert run.result.synced
    kept = [(step, step) for step in range(20, 1000) if step != 666]
    assert points(remote, run.result.run_id, "kept") == kept
    lines = note(remote, run.result.run_id, "refused.jsonl", tmp_path).splitlines()
    aside = {(record["key"], record["step"]) for record in map(json.loads, lines)}
    assert aside == {("banned", i) for i in range(1000)} | {("kept", i) for i in [*range(20), 666]}
    assert remote.get_run(run.result.run_id).data.tags[names.REFUSED] == "1021"
    assert len(warned("set aside")) == len(warned()) == 1
    assert len(proxy.requests) < 250  # Not two for each refused point.


@pytest.mark.parametrize(
    "message",
    [
        "Try later.",
        "QueuePool limit reached (Background on this error at: https://sqlalche.me/e/20/3o7r)",
    ],
)
def test_a_server_that_refuses_everything_costs_no_record(proxy, via, remote, name, message):
    refusal = faults.status(400, {"error_code": "BAD_REQUEST", "message": message})
    with proxy.inject(refusal, on="log-batch") as outage:
        train(name, timeout=0, **via)
        wait_for(lambda: outage.hits > 1)
    ts.sync(via["directory"])
    assert names.REFUSED not in assert_whole(remote, name).data.tags


def test_batches_that_are_too_large_for_a_gateway_are_split(proxy, via, remote, name, warned):
    too_large = faults.status(413)
    proxy.inject(
        lambda exchange: (too_large if len(exchange.body) > 3000 else faults.Exchange.pass_on)(
            exchange
        ),
        on="log-batch",
    )
    assert train(name, **via).synced
    assert_whole(remote, name)
    assert not warned()


def test_weights_that_are_too_large_stay_on_disk(proxy, via, remote, name, warned):
    with proxy.inject(faults.status(413), on="best.safetensors"):
        result = train(name, timeout=FOR_EVER, **via)
    assert not result.synced
    assert warned("client_max_body_size")
    ts.sync(via["directory"])
    assert_whole(remote, name)


def follow_advice(message, store):
    """Run the `mlflow` command that a message names."""
    (command,) = re.findall(r"`mlflow (.*?)`", message)
    outcome = CliRunner().invoke(
        mlflow.cli.cli, shlex.split(command), env={"MLFLOW_TRACKING_URI": store}
    )
    assert outcome.exit_code == 0, outcome.output


def test_an_experiment_deleted_beforehand_is_said_with_its_fix(via, server, remote, name, warned):
    remote.delete_experiment(remote.create_experiment(name))
    assert not train(name, timeout=FOR_EVER, **via).synced
    follow_advice(warned(f"The experiment {name!r} has been deleted")[0], server)
    assert [run.state for run in ts.sync(via["directory"])] == ["delivered"]
    assert_whole(remote, name)


@pytest.mark.parametrize("what", ["run", "experiment"])
def test_what_is_deleted_and_restored_meanwhile_is_delivered(
    via, server, remote, name, warned, what
):
    def after_check(index):
        if index == 0:
            wait_for(lambda: is_caught_up(via["directory"]))
            info = runs(remote, name)[0].info
            getattr(remote, f"delete_{what}")(getattr(info, f"{what}_id"))
        elif index == 1:
            follow_advice(wait_for(lambda: warned(f"mlflow {what}s restore"))[0], server)

    assert train(name, after_check=after_check, **via).synced
    assert_whole(remote, name)
    assert len(warned("has been deleted")) == 1


def test_a_blocked_leftover_is_not_taken_for_the_present_run(via, remote, name, warned):
    remote.delete_experiment(remote.create_experiment(f"{name}-old"))
    train(f"{name}-old", offline=True, **via)
    old = folder_in(via["directory"]).path
    assert train(name, timeout=FOR_EVER, **via).synced
    assert len(warned(f"An earlier run waits for this in {old}")) == len(warned()) == 1


def test_a_name_that_the_registry_refuses_leaves_a_logged_model(proxy, via, remote, name, warned):
    proxy.inject(faults.refuse_record(re.compile(b"")), on="registered-models/create")
    result = train(name, register=name, strict=False, **via)
    assert (result.synced, result.version) == (True, None)
    run = remote.get_run(result.run_id)
    assert run.info.status == "FINISHED"
    assert f"models:/{run.data.tags[names.MODEL_ID]}" in result.note
    assert len(warned("The registry refused")) == 1


@pytest.mark.parametrize("code", ["QUOTA_EXCEEDED", "FEATURE_DISABLED", "ENDPOINT_NOT_FOUND"])
def test_a_refusal_for_good_is_told_once_and_not_tried_for_ever(
    proxy, via, remote, directory, name, warned, code
):
    refusal = faults.status(400, {"error_code": code, "message": "No more runs."})
    with proxy.inject(refusal, on="runs/create"):
        assert not train(name, timeout=3600, **via).synced
        wait_for(lambda: not processes.underway())
    assert len(warned("No more runs")) == 2  # When it happens, and at the exit.
    ts.sync(directory)
    assert_whole(remote, name)
