"""How a shipper process is started, and which runs can share one."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from trackstop.compat.mlflow import databricks_login

_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from trackstop.shipper.worker.main import main; main()"
)
_PER_RUN = re.compile(r"_?MLFLOW_(TRACKING_URI|EXPERIMENT_(NAME|ID)|RUN_ID|ACTIVE_MODEL_ID)")
_LOGIN = re.compile(
    r"MLFLOW_TRACKING_(USERNAME|PASSWORD|TOKEN|AUTH|AWS_SIGV4|CLIENT_CERT_PATH)|PGPASSWORD|MYSQL_PWD"
)
_CONNECTION = re.compile(r"(?i)(MLFLOW|AWS|AZURE|GOOGLE|DATABRICKS|PG|SSL).*|.*_(PROXY|CA_BUNDLE)")


@dataclass(frozen=True)
class Launch:
    """A shipper's surroundings. Runs with equal ones share a process.

    They differ by folder, in which MLflow roots artifacts, and by connection settings, because
    one store's token must never go to another.
    """

    folder: str
    inode: int
    settings: frozenset[tuple[str, str]] = field(repr=False)
    environment: dict[str, str] = field(repr=False, compare=False)

    @classmethod
    def here(cls, *, anonymous: bool) -> "Launch":
        """The present surroundings; if `anonymous`, without the environment's MLflow login."""
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (_PER_RUN.fullmatch(name) or (anonymous and _LOGIN.fullmatch(name)))
        }
        if not anonymous and "DATABRICKS_RUNTIME_VERSION" in os.environ:
            environment = databricks_login() | environment
        settings = frozenset(item for item in environment.items() if _CONNECTION.fullmatch(item[0]))
        return cls(os.getcwd(), os.stat(".").st_ino, settings, environment)

    def start(self, stderr: IO[bytes]) -> "subprocess.Popen[bytes]":
        """Start a shipper, with unbuffered pipes for orders and reports."""
        # With -P, a user's `random.py` in the working directory cannot shadow a library.
        # In its own group, Ctrl-C and torchrun's group kill leave it to finish the job. In a
        # session of its own, Linux would not weigh its priority against the trainer's.
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, str(Path(__file__).parents[2])],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            cwd=self.folder,
            env=self.environment,
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )


def has_login() -> bool:
    """Whether the environment holds a login for an MLflow server or its database."""
    return any(map(_LOGIN.fullmatch, os.environ))
