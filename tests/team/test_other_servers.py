"""An MLflow 2 server, MySQL, and a server on which users have only some rights."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import pytest
import torch
from mlflow import MlflowClient
from support.delivered import points, runs
from support.life import X, assert_whole_life, train_to
from support.servers import free_port, mlflow_server, service, wait_for

import trackstop as ts
from trackstop.store import names
from trackstop.store.doctor import examine

pytestmark = pytest.mark.team


@pytest.fixture(scope="module")
def old_server(tmp_path_factory):
    python = Path(sys.prefix, "mlflow-2", "bin", "python")
    assert python.exists(), "`make test-team` installs MLflow 2"
    folder, port = tmp_path_factory.mktemp("old"), free_port()
    command = [python, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
    env = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    with service(command, f"http://127.0.0.1:{port}/health", folder, env):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def mysql(tmp_path_factory):
    import pymysql

    places = os.pathsep.join([str(Path(sys.prefix, "mysql", "bin")), os.environ["PATH"]])
    program = shutil.which("mysqld", path=places)
    assert program, "mysqld is missing: install MySQL"
    folder, port = tmp_path_factory.mktemp("mysql"), free_port()
    command = [program, "--no-defaults", f"--datadir={folder / 'data'}", "--skip-log-bin"]
    command += ["--user=root"] if os.geteuid() == 0 else []
    subprocess.run([*command, "--initialize-insecure"], check=True, capture_output=True)
    command += ["--bind-address=127.0.0.1", f"--port={port}", "--socket=", "--mysqlx=OFF"]
    command.append("--innodb-flush-log-at-trx-commit=0")

    def create_database():
        try:
            with pymysql.connect(host="127.0.0.1", port=port, user="root") as connection:
                return connection.cursor().execute("CREATE DATABASE mlflow")
        except pymysql.OperationalError:
            return False

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(create_database)
            yield f"mysql+pymysql://root@127.0.0.1:{port}/mlflow"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def mysql_server(mysql, tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("on-mysql"), "--backend-store-uri", mysql) as url:
        yield url


def test_an_mlflow_2_server(old_server, name, tmp_path, caplog):
    result = assert_whole_life(old_server, name, name, tmp_path)
    assert {run.info.status for run in runs(MlflowClient(old_server), name)} == {"FINISHED"}
    assert not [each.getMessage() for each in caplog.records if each.name == "trackstop"]
    mlflow.set_tracking_uri(old_server)
    try:
        assert mlflow.pyfunc.load_model(result.model_uri).predict(X.numpy()).tolist() == [[2]] * 3
    finally:
        mlflow.set_tracking_uri(None)
    assert examine(old_server).ok


def test_a_server_on_mysql(mysql_server, name, tmp_path):
    assert_whole_life(mysql_server, name, name, tmp_path)


@pytest.mark.parametrize("way", ["through the server", "directly"])
@pytest.mark.parametrize("params", [{}, {"Depth": 1, "depth": 2}], ids=["metrics", "params too"])
def test_keys_that_mysql_takes_for_one_all_arrive(mysql, mysql_server, name, tmp_path, way, params):
    client, model = MlflowClient(mysql_server), torch.nn.Linear(2, 1)
    client.create_experiment(name, str(tmp_path / "artifacts"))
    uri = mysql if way == "directly" else mysql_server
    options = {"experiment": name, "tracking_uri": uri, "directory": tmp_path, "params": params}
    with ts.track(model, torch.optim.SGD(model.parameters(), 0.5), **options) as run:
        for epoch in run.epochs(2):
            run.log({"LR": 7, "cafe": 1, "café": 2})
            run.check(val_loss=-epoch)
    data = client.get_run(run.result.run_id).data
    assert names.REFUSED not in data.tags
    assert {value for key, value in data.params.items() if "epth" in key} == set(
        map(str, params.values())
    )
    for key, value in {"lr": 0.5, "LR.log": 7, "cafe": 1, "café.log": 2}.items():
        assert points(client, run.result.run_id, key) == [(0, value), (1, value)]


def test_a_server_with_logins_and_partial_rights(name, tmp_path, monkeypatch, caplog):
    from mlflow.server.auth.client import AuthServiceClient

    password = "dummy-test-password"
    env = {"MLFLOW_FLASK_SERVER_SECRET_KEY": "dummy", "MLFLOW_AUTH_ADMIN_PASSWORD": password}
    settings = Path(mlflow.__file__).parent / "server" / "auth" / "basic_auth.ini"
    env["MLFLOW_AUTH_CONFIG_PATH"] = str(tmp_path / "auth.ini")
    # Otherwise it hashes the password again for each request.
    (tmp_path / "auth.ini").write_text(f"{settings.read_text()}\nauth_cache_ttl_seconds = 600")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)

    def become(user):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)

    with mlflow_server(tmp_path, "--app-name", "basic-auth", env=env) as url:
        become("admin")
        client, accounts = MlflowClient(url), AuthServiceClient(url)
        experiment = client.create_experiment(name)
        for model in (name, "theirs"):
            client.create_registered_model(model)
        for user in ("editor", "reader"):
            accounts.create_user(user, password)
        accounts.grant_user_permission("editor", "experiment", experiment, "EDIT")
        accounts.grant_user_permission("editor", "registered_model", name, "EDIT")

        become("editor")  # Who may write, but not delete.
        assert_whole_life(url, name, name, tmp_path)
        with pytest.raises(ts.TrackstopError, match="not add versions to this model"):
            train_to(1, name, "theirs", tracking_uri=url, directory=tmp_path / "refused")
        assert {run.info.status for run in runs(client, name)} == {"FINISHED"}

        become("reader")
        assert len(ts.compare(name, tracking_uri=url)) == 3
        with pytest.raises(ts.TrackstopError, match="lacks a permission"):
            ts.promote(name, version=2, force=True, tracking_uri=url)
        with pytest.raises(ts.TrackstopError, match="not permitted to write"):
            train_to(1, name, name, tracking_uri=url, directory=tmp_path / "kept", timeout=3600)
        become("editor")
        assert [run.version for run in ts.sync(tmp_path / "kept", tracking_uri=url)] == [3]
