"""A team's services on loopback: PostgreSQL, an S3 service, and `mlflow server` on both."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.servers import free_port, mlflow_server, service

BUCKET = "artifacts"


@dataclass
class Postgres:
    """A cluster of its own, which knows one user with a password."""

    folder: Path
    port: int
    password = "dummy-db-password"

    @property
    def uri(self):
        return f"postgresql+psycopg2://team:{self.password}@127.0.0.1:{self.port}/postgres"

    def create(self):
        (self.folder / "password").write_text(self.password)
        if self._account():
            shutil.chown(self.folder, "postgres")
        login = ["--username=team", "--pwfile=password", "--auth=scram-sha-256"]
        self._run("initdb", "--no-sync", "--encoding=UTF8", "--locale=C", *login)

    def start(self):
        settings = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log=log", f"--options={settings}")

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def _account(self):
        """PostgreSQL does not run as root."""
        return (
            {"user": "postgres", "group": "postgres", "extra_groups": []}
            if os.geteuid() == 0
            else {}
        )

    def _run(self, program, *arguments):
        places = [os.environ["PATH"]]
        if shutil.which("pg_config"):
            places.insert(0, subprocess.check_output(["pg_config", "--bindir"], text=True).strip())
        found = shutil.which(program, path=os.pathsep.join(places))
        assert found, f"{program} is missing: install PostgreSQL"
        command = [found, "--pgdata", self.folder / "data", *arguments]
        subprocess.run(command, cwd=self.folder, check=True, **self._account())


@pytest.fixture(scope="module")
def postgres():
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory() as folder:
        cluster = Postgres(Path(folder), free_port())
        cluster.create()
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A client of moto's S3. Meanwhile, the environment leads to it and to no real account."""
    import boto3

    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    settings = {
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": url,
        "MLFLOW_S3_ENDPOINT_URL": url,
    }
    with pytest.MonkeyPatch.context() as patch:
        for variable in [each for each in os.environ if each.startswith("AWS_")]:
            patch.delenv(variable)
        for variable, value in settings.items():
            patch.setenv(variable, value)
        with service(command, url, folder):
            client = boto3.client("s3", endpoint_url=url)
            client.create_bucket(Bucket=BUCKET)
            yield client


@pytest.fixture(scope="module")
def team_server(postgres, s3, tmp_path_factory):
    """The URL of an `mlflow server` with its records in PostgreSQL and its files in S3."""
    options = ["--backend-store-uri", postgres.uri, "--artifacts-destination", f"s3://{BUCKET}"]
    with mlflow_server(tmp_path_factory.mktemp("team"), *options) as url:
        yield url
