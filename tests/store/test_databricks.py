"""Databricks with Unity Catalog, as a stand-in plays it."""

import pytest
from mlflow import MlflowClient
from support import proxy as faults
from support.databricks import TOKEN, Workspace
from support.life import assert_whole_life, train_to

import trackstop as ts
from trackstop.registry.clean import clean
from trackstop.store.doctor import examine

pytestmark = pytest.mark.long

STORE = {"tracking_uri": "databricks"}


@pytest.fixture(scope="module")
def gateway(server, tmp_path_factory):
    """One for all tests, since the client and the shipper keep their connections."""
    with faults.Proxy(server) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATABRICKS_HOST", proxy.url)
        patch.setenv("DATABRICKS_TOKEN", TOKEN)
        patch.setenv("DATABRICKS_AUTH_TYPE", "pat")
        proxy.workspace = Workspace(proxy.url, tmp_path_factory.mktemp("artifacts"))
        proxy.faults = {}

        def answer(exchange):
            action = exchange.path.partition("?")[0].rpartition("/")[2]
            proxy.faults.pop(action, proxy.workspace)(exchange)

        proxy.inject(answer)
        yield proxy


@pytest.fixture
def model(name):
    return f"main.Shop.{name}"


def test_runs_finish_and_models_register_promote_and_load(gateway, name, model, tmp_path):
    tags = {"team/owner": "x" * 2000} | {f"note.{number}": number for number in range(60)}
    assert_whole_life("databricks", f"/Shared/{name}", model, tmp_path, tags=tags)
    stored = gateway.workspace.models[model.lower()]
    assert stored["versions"]["2"]["tags"]["trackstop__best_value"] == "2.0"
    examination = examine("databricks", f"/Shared/{name}")
    assert [each for each in examination.findings if each.status == "failed"] == []
    assert [old.kept_because for old in clean(model, keep=0, delete=True, **STORE)][1] is None
    assert list(stored["versions"]) == ["1"]


def test_a_long_history_stays_within_the_limit_on_tags(gateway, server, name, model):
    for value in (3, 2, 1):
        train_to(value, f"/Shared/{name}", model, **STORE)
    options = {"alias": "EU-west", "reason": '"' * 500, **STORE}
    ts.promote(model, version=2, **options)
    ts.promote(model, **options)
    ts.rollback(model, **options)
    for turn in range(50):
        assert ts.promote(model, version=1 + turn % 2, force=True, **options).promoted
    assert set(ts.history(model, "eu-west", **STORE)["what"]) == {"rollback", "force"}
    for number in range(101):
        MlflowClient(server).create_experiment(f"/Shared/{name}/{number}")
    assert ts.promote(model, **options).verdict == "held back"
    assert len(ts.compare(**STORE)) == 3


def test_a_version_whose_files_were_cut_off_is_made_again(gateway, name, model):
    gateway.faults["finalize"] = faults.status(400, {"error_code": "INTERNAL_ERROR", "message": ""})
    assert train_to(1, f"/Shared/{name}", model, **STORE).version == 2
    versions = gateway.workspace.models[model.lower()]["versions"]
    assert {number: each["status"] for number, each in versions.items()} == {"2": "READY"}


@pytest.mark.parametrize(
    ("experiment", "model", "advice"),
    [(None, "a.b.c", "workspace path"), ("e", "a.b.c", "workspace path"), ("/e", "m", "catalog")],
)
def test_names_that_it_would_refuse_are_refused_before_training(
    tmp_path, experiment, model, advice
):
    with pytest.raises(ValueError, match=advice):
        train_to(1, experiment, model, offline=True, directory=tmp_path, **STORE)
