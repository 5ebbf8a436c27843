"""Local stores: created safely, and refused with a fix that works."""

import os
import re
import shlex
import shutil
import sqlite3
from contextlib import closing

import mlflow.cli
import pytest
import sqlalchemy
from alembic import command
from click.testing import CliRunner
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base
from mlflow.store.tracking.file_store import FileStore
from support.delivered import assert_whole, is_caught_up, script, train
from support.proxy import status
from support.servers import wait_for

import trackstop as ts
from trackstop.cli import main
from trackstop.store.connection import connect
from trackstop.store.uris import sqlite_uri


def follow_advice(message):
    """Run every `mlflow` and `trackstop` command that a message names."""
    commands = re.findall(r"`(mlflow|trackstop) (.*?)`", message)
    assert commands
    for program, words in commands:
        outcome = CliRunner().invoke(
            mlflow.cli.cli if program == "mlflow" else main, shlex.split(words)
        )
        assert outcome.exit_code == 0, outcome.output


def revision(file):
    with closing(sqlite3.connect(file)) as database:
        return database.execute("select version_num from alembic_version").fetchone()


def test_an_older_store_is_left_alone_until_the_user_upgrades_it(directory, name, warned, tmp_path):
    file = tmp_path / "my store.db"
    uri = sqlite_uri(file)
    with sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).begin() as connection:
        Base.metadata.create_all(connection)
        config = _get_alembic_config(uri)
        config.attributes["connection"] = connection
        command.upgrade(config, "+20")
    before = revision(file)
    assert not train(name, tracking_uri=uri, directory=directory, timeout=3600).synced
    assert revision(file) == before
    follow_advice(warned("another version of MLflow")[0])
    ts.sync(directory)
    assert_whole(connect(uri), name)


def test_a_newer_store_says_to_upgrade_mlflow(home, tmp_path):
    file = shutil.copy(home / "mlflow.db", tmp_path / "newer.db")
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("update alembic_version set version_num = 'from_the_future'")
    with pytest.raises(ts.TrackstopError, match="pip install --upgrade mlflow"):
        connect(sqlite_uri(file))


def test_a_file_that_is_no_database_is_said(tmp_path):
    (tmp_path / "notes.db").write_text("Not a database. " * 100)
    with pytest.raises(ts.TrackstopError, match="not a database"):
        connect(sqlite_uri(tmp_path / "notes.db"))


@pytest.mark.parametrize("scheme", ["http", "ftp", "postgresql", "postgresql+unknown"])
def test_a_malformed_uri_is_said_at_once(directory, name, warned, scheme):
    uri = f"{scheme}://127.0.0.1:port"
    assert not train(name, tracking_uri=uri, directory=directory, timeout=3600).synced
    assert warned("is not a valid URL" if scheme == "http" else "does not support")


def test_an_old_file_store_is_said_with_a_fix_that_works(name, warned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        old = FileStore(str(tmp_path / "mlruns"))
        earlier = old.create_run("0", "ann", 0, [], "earlier").info.run_id
    assert not train(name, timeout=3600).synced
    follow_advice(warned("old MLflow file store")[0])
    store = connect(sqlite_uri(tmp_path / "mlflow.db"))
    assert_whole(store, name)
    assert store.get_run(earlier).info.run_name == "earlier"


def test_a_store_that_has_lost_the_run_gets_all_of_it_again(proxy, via, remote, name):
    def after_check(index):
        if index == 1:
            wait_for(lambda: is_caught_up(via["directory"]))
            experiment = remote.get_experiment_by_name(name).experiment_id
            (run,) = remote.search_runs([experiment])
            remote.delete_run(run.info.run_id)
            proxy.inject(status(404, {"error_code": "RESOURCE_DOES_NOT_EXIST"}), on=run.info.run_id)

    assert train(name, after_check=after_check, **via).synced
    assert_whole(remote, name)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kills_during_creation_leave_no_half_store(tmp_path):
    source = """
        import os, signal, sqlalchemy
        import mlflow.store.tracking.sqlalchemy_store
        from trackstop.store.connection import connect

        def die(*_):
            os.kill(os.getpid(), signal.SIGKILL)

        def die_at(words):
            @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
            def watch(connection, cursor, statement, *_):
                if words in statement:
                    die()

        for moment in ("CREATE TABLE runs", "ALTER TABLE", "INSERT INTO experiments", "rename"):
            if not os.fork():
                os.replace = die
                die_at(moment)
                connect(create=True)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]), os.path.exists("mlflow.db"))
        print([experiment.name for experiment in connect(create=True).search_experiments()])
    """
    with script(tmp_path, source) as process:
        output, errors = process.communicate()
    assert output.splitlines() == [*["-9 False"] * 4, "['Default']"], errors
    assert [file.name for file in tmp_path.glob("mlflow.db*")] == ["mlflow.db"]
