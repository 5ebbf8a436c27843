"""`mlflow models serve`, in an environment that has only what the model's requirements ask for.

The environment is linked together from the distributions that are installed here, which must be
the pinned ones. A new install would take minutes for each model, and could fetch a CUDA torch.
"""

import json
import os
import subprocess
import sysconfig
import urllib.request
import venv
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from support.servers import free_port, service


def clean_environment(requirements_file, folder):
    """Make it in `folder`, and return the variables with which to run in it."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for distribution in _closure(requirements_file.read_text().splitlines()):
        _link(distribution, packages)
        for script in distribution.entry_points.select(group="console_scripts"):
            file = folder / "bin" / script.name
            start = (
                f"from {script.module} import {script.attr}\nraise SystemExit({script.attr}())\n"
            )
            file.write_text(f"#!{folder}/bin/python\n{start}")
            file.chmod(0o755)
    variables = {**os.environ, "PYTHONPATH": ""}
    variables["PATH"] = os.pathsep.join([str(folder / "bin"), os.defpath])
    check = (
        "import importlib.util as u; assert not u.find_spec('trackstop') and u.find_spec('torch')"
    )
    subprocess.run(["python", "-c", check], env=variables, cwd=folder, check=True)
    return variables


@contextmanager
def serving(model, environment, variables):
    """Yield a function that posts a JSON value or a CSV text, and returns the predictions."""
    port = free_port()
    command = ["mlflow", "models", "serve", "-m", model, "--env-manager", "local"]
    command += ["--host", "127.0.0.1", "--port", str(port)]

    def post(body):
        kind, text = (
            ("text/csv", body) if isinstance(body, str) else ("application/json", json.dumps(body))
        )
        url = f"http://127.0.0.1:{port}/invocations"
        request = urllib.request.Request(url, text.encode(), {"Content-Type": kind})
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["predictions"]

    with service(command, f"http://127.0.0.1:{port}/ping", environment, variables):
        yield post


def _closure(lines):
    """The distributions that pip would install for these requirements."""
    found, seen, waiting = {}, set(), list(map(Requirement, lines))
    while waiting:
        requirement = waiting.pop()
        distribution = metadata.distribution(requirement.name)
        assert requirement.specifier.contains(distribution.version, prereleases=True), requirement
        found[distribution.name] = distribution
        for extra in {"", *requirement.extras}:
            if (distribution.name, extra) not in seen:
                seen.add((distribution.name, extra))
                needs = map(Requirement, distribution.requires or [])
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return found.values()


def _link(distribution, packages):
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        source = Path(distribution.locate_file(top))
        if source.exists() and not (packages / top).exists():
            (packages / top).symlink_to(source)
