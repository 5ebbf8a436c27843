"""Logins reach their own server, and nothing else."""

import base64
import os

import pytest
from support import proxy as faults
from support.delivered import assert_whole, folder_in, is_caught_up, shippers, train
from support.servers import wait_for

import trackstop as ts
from trackstop.shipper.processes import withdraw
from trackstop.store import failures
from trackstop.store.uris import redact

SECRET = "hunter2-dummy"
BASIC = "Basic " + base64.b64encode(f"ann:{SECRET}".encode()).decode()


def with_login(url, password=SECRET):
    return url.replace("//", f"//ann:{password}@")


def files_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("way", ["uri", "password", "token"])
def test_a_login_is_in_no_file_argument_tag_or_message(
    proxy, directory, remote, name, caplog, capfd, monkeypatch, way
):
    uri = with_login(proxy.url) if way == "uri" else proxy.url
    login = {"password": {"USERNAME": "ann", "PASSWORD": SECRET}, "token": {"TOKEN": SECRET}}
    for variable, value in login.get(way, {}).items():
        monkeypatch.setenv(f"MLFLOW_TRACKING_{variable}", value)
    echo = faults.status(418, f"Cannot serve ann, whose password is {SECRET}.")
    outage = proxy.inject(echo, on="log-batch")
    proxy.inject(faults.require_login(f"Bearer {SECRET}" if way == "token" else BASIC))
    seen = []

    def after_check(index):
        if index == 3:
            wait_for(lambda: "stalled" in caplog.text)
            outage.lift()
            wait_for(lambda: is_caught_up(directory))
            seen.extend([files_in(directory), *(shipper.cmdline() for shipper in shippers())])

    options = {"params": {"store": uri}, "progress": None, "register": name}
    result = train(name, after_check=after_check, tracking_uri=uri, directory=directory, **options)
    run = assert_whole(remote, name, registered=True)
    seen += [files_in(directory), result, run, remote.get_model_version(name, "1")]
    assert SECRET not in repr([*seen, caplog.text, capfd.readouterr()])


@pytest.mark.parametrize(
    "denial",
    [faults.status(401), faults.status(403, {"message": "Forbidden"})],
    ids=["mlflow's", "a gateway's"],
)
def test_a_wrong_password_is_said_at_once(proxy, directory, remote, name, warned, denial):
    proxy.inject(faults.require_login(BASIC, denial))
    wrong = with_login(proxy.url, "wrong-dummy")
    assert not train(name, tracking_uri=wrong, directory=directory, timeout=3600).synced
    assert warned("rejected the credentials")
    assert not warned("wrong-dummy")
    (synced,) = ts.sync(directory, tracking_uri=with_login(proxy.url))
    assert (synced.state, synced.tracking_uri) == ("delivered", proxy.url)
    assert_whole(remote, name)


def test_sync_does_not_send_one_stores_token_to_another(proxy, via, server, name, monkeypatch):
    train(name, offline=True, **via)
    proxy.inject(faults.require_login("Bearer something-else"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", SECRET)
    (synced,) = ts.sync(via["directory"])
    assert proxy.logins == {None}
    assert "login was not sent" in synced.problem


def test_sync_sends_the_login_only_once_the_user_names_the_store(proxy, via, name, monkeypatch):
    train(name, offline=True, **via)
    proxy.inject(faults.require_login(f"Bearer {SECRET}"))
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", SECRET)
    (synced,) = ts.sync(via["directory"])
    assert proxy.logins == {None}
    assert "login was not sent" in synced.problem
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
    assert [run.state for run in ts.sync(via["directory"])] == ["delivered"]


def test_a_database_password_is_in_no_file_or_message(proxy, directory, name, caplog):
    pytest.importorskip("psycopg2")
    uri = with_login(proxy.url).replace("http", "postgresql+psycopg2") + "/mlflow"
    waiting = lambda index: wait_for(lambda: "connection refused" in caplog.text)  # noqa: E731
    with proxy.refusing():
        result = train(name, after_check=waiting, tracking_uri=uri, directory=directory, timeout=0)
        withdraw(folder_in(directory))
    assert SECRET not in repr([files_in(directory), result, caplog.text])


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://ann:pw@host:5000/x", "https://host:5000/x"),
        ("https://token@host", "https://host"),
        ("postgresql://ann:p@s/s#?@db/mlflow", "postgresql://db/mlflow"),
        ("postgresql://ann@corp:p/w@db/mlflow", "postgresql://db/mlflow"),
        ("postgresql://ann:two words@db/mlflow", "postgresql://db/mlflow"),
        ("mysql://db/mlflow?charset=utf8&passwd=x", "mysql://db/mlflow?charset=utf8&passwd=***"),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dx", "mssql+pyodbc:///?odbc_connect=***"),
        ("see http://host:80 or ask ann@corp", "see http://host:80 or ask ann@corp"),
        ("sqlite:////home/ann@corp/mlflow.db", "sqlite:////home/ann@corp/mlflow.db"),
    ],
)
def test_credentials_are_taken_out_of_a_uri(uri, shown):
    assert redact(uri) == shown


@pytest.mark.parametrize("said", [f"Authorization: {BASIC}", repr(f"{SECRET}\n"), "Bearer a.B-9"])
def test_a_login_is_taken_out_of_an_error_as_it_was_sent(monkeypatch, said):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", f"{SECRET}\n")
    scrubbed = failures.scrub(f"Basic authentication failed: {said}", "http://127.0.0.1")
    assert scrubbed.startswith("Basic authentication failed: ")
    assert scrubbed.removesuffix("\\n'").endswith("***")


def test_a_password_that_is_a_common_word_does_not_garble_advice(monkeypatch):
    monkeypatch.setitem(os.environ, "POSTGRES_PASSWORD", "mlflow")
    advice = ts.TrackstopError("Run `mlflow db upgrade`.")
    assert failures.diagnose(advice, "http://127.0.0.1") == (True, str(advice))
