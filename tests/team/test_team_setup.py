"""Delivery to PostgreSQL and S3, through a server and directly."""

import json
import math
import os

import pytest
import torch
from mlflow import MlflowClient
from support import proxy as faults
from support.delivered import assert_whole, is_caught_up, points, runs, script, train, versions
from support.servers import wait_for

import trackstop as ts
from trackstop.store import names

pytestmark = pytest.mark.team


@pytest.fixture
def team(team_server):
    return MlflowClient(team_server)


def stored(s3, text):
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket="artifacts")
    return [item["Key"] for page in pages for item in page["Contents"] if text in item["Key"]]


def test_sixteen_trainings_at_once_are_each_registered(team, team_server, s3, name, tmp_path):
    source = """
        import json, multiprocessing, sys, torch, trackstop as ts
        name, uri = sys.argv[1:]
        context = multiprocessing.get_context("fork")
        together = context.Barrier(16)

        def train(index, meet=together.wait, **options):
            model = torch.nn.Linear(2, 1).eval().requires_grad_(False)
            options |= {"experiment": name, "register": name, "tracking_uri": uri}
            with ts.track(model, progress=False, timeout=60, **options) as run:
                for epoch in run.epochs(20):
                    for step in range(10):
                        run.log(train_loss=index)
                    model.bias.fill_(index + abs(epoch - 10))
                    run.check(val_loss=model(torch.zeros(3, 2)).mean())
                meet()
            return run.result.synced, run.result.run_id, run.result.version

        train(0, lambda: None, offline=True, directory="warm-up")  # Workers inherit the imports.
        with context.Pool(16) as pool:
            print(json.dumps(pool.map(train, range(16), chunksize=1)))
    """
    with script(tmp_path, source, name, team_server) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    synced, run_ids, numbers = zip(*json.loads(output), strict=True)
    assert all(synced), errors
    assert sorted(numbers) == list(range(1, 17))
    statuses = {run.info.run_id: run.info.status for run in runs(team, name)}
    assert statuses == dict.fromkeys(run_ids, "FINISHED")
    made = {int(version.version): version.run_id for version in versions(team, name)}
    assert made == dict(zip(numbers, run_ids, strict=True))
    for index, run_id in enumerate(run_ids):
        assert points(team, run_id, "train_loss") == [(step, index) for step in range(200)]
        assert points(team, run_id, "val_loss") == [(i, index + abs(i - 10)) for i in range(20)]
        assert len(stored(s3, f"{run_id}/artifacts/checkpoint/best.safetensors")) == 1
    assert ts.promote(name, tracking_uri=team_server).version == numbers[0]
    model = torch.nn.Linear(2, 1)
    ts.load_weights(model, f"models:/{name}/{numbers[7]}", tracking_uri=team_server)
    assert model.bias.item() == 7


def test_awkward_values_arrive_once_although_answers_are_lost(team, team_server, name, tmp_path):
    params = {"nul": "a\0b", "long": "é" * 10_000, "half": "\ud800", "k" * 300: 1}
    values = [math.nan, math.inf, -math.inf, 5e-324, 1.0]
    with faults.Proxy(team_server) as proxy:
        proxy.inject(faults.lose_answer, on="log-batch", times=2)
        options = {"tracking_uri": proxy.url, "directory": tmp_path, "params": params}
        with ts.track(torch.nn.Linear(2, 1), experiment=name, progress=False, **options) as run:
            for value in values:
                run.log(far=value, step=2**62)
                run.check(val_loss=value)
    assert run.result.synced
    assert [step for step, _ in points(team, run.result.run_id, "val_loss")] == list(range(5))
    data = team.get_run(run.result.run_id).data
    assert names.REFUSED not in data.tags
    assert data.params.keys() >= set(map(names.mlflow_key, params))


@pytest.mark.parametrize("way", ["through the server", "directly"])
def test_a_restart_of_the_database_loses_nothing(team, postgres, name, tmp_path, caplog, way):
    team.create_experiment(name, f"s3://artifacts/{name}")  # The shipper uploads to S3 itself.

    def after_check(index):
        if index == 0:
            wait_for(lambda: is_caught_up(tmp_path))
            postgres.stop()
        elif index == 2:
            try:
                wait_for(lambda: "stalled" in caplog.text)
                local.extend(path.read_bytes() for path in tmp_path.glob("*/*.json*"))
            finally:
                postgres.start()

    uri, local = postgres.uri if way == "directly" else team.tracking_uri, []
    options = {"tracking_uri": uri, "directory": tmp_path, "timeout": 60}
    result = train(name, register=name, after_check=after_check, **options)
    run = assert_whole(team, name, registered=True)
    assert names.REFUSED not in run.data.tags
    everything = repr([local, result, run, versions(team, name), caplog.text])
    assert postgres.password not in everything
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in everything


def test_a_wrong_database_password_is_said_at_once(team, postgres, name, tmp_path, caplog):
    team.create_experiment(name, f"s3://artifacts/{name}")
    wrong = postgres.uri.replace(postgres.password, "wrong-dummy")
    assert not train(name, tracking_uri=wrong, directory=tmp_path, timeout=3600).synced
    assert "rejected the credentials" in caplog.text
    assert "wrong-dummy" not in caplog.text
    (unauthenticated,) = ts.sync(tmp_path, timeout=3600)
    assert "MLFLOW_TRACKING_URI" in unauthenticated.problem
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", postgres.uri)
        assert [run.state for run in ts.sync(tmp_path)] == ["delivered"]
    assert_whole(team, name)


def test_a_bucket_that_denies_access_is_said_at_once(team, s3, name, tmp_path, caplog, monkeypatch):
    team.create_experiment(name, f"s3://artifacts/{name}")
    denial = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    with faults.Proxy(s3.meta.endpoint_url) as proxy, monkeypatch.context() as patch:
        proxy.inject(faults.status(403, denial))
        patch.setenv("MLFLOW_S3_ENDPOINT_URL", proxy.url)
        result = train(name, tracking_uri=team.tracking_uri, directory=tmp_path, timeout=3600)
    assert not result.synced
    assert "AWS_ACCESS_KEY_ID" in caplog.text
    assert [run.state for run in ts.sync(tmp_path)] == ["delivered"]
    assert_whole(team, name)
