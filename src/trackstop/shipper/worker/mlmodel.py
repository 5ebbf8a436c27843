"""Completing a packaged model's folder into an MLflow model."""

import json
import os
import re
from pathlib import Path
from typing import Any

import mlflow
import yaml
from mlflow.models import Model

from trackstop.errors import TrackstopError
from trackstop.shipper.worker.signature import add_example, add_signature

_VERSION = 2
_ALLOW_CODE = "MLFLOW_ALLOW_MODEL_CODE_EXECUTION"


def write_mlmodel(package: Path, target: Path, *, model_id: str | None, run_id: str) -> None:
    """Write to `target` what makes `package` an MLflow model: MLmodel and the environment files.

    Raises:
        TrackstopError: A newer trackstop wrote the package.
    """
    manifest = json.loads((package / "data" / "manifest.json").read_text(encoding="utf-8"))
    if manifest["version"] > _VERSION:
        raise TrackstopError(
            f"The model in {package} was packaged by a newer trackstop. Upgrade, then sync again."
        )
    target.mkdir(exist_ok=True)
    _write_environment(target, manifest)
    model = Model(run_id=run_id, model_id=model_id, flavors=_flavors(manifest, package))
    add_signature(model, manifest)
    stored = [path for path in package.rglob("*") if path.is_file() and path.parent != package]
    model.model_size_bytes = sum(path.stat().st_size for path in stored)
    add_example(model, manifest, package / "data", target)
    model.save(str(target / "MLmodel"))


def _flavors(manifest: dict[str, Any], package: Path) -> dict[str, Any]:
    pyfunc = {
        "loader_module": manifest.get("raw", manifest)["loader"],
        "code": "code",
        "data": "data",
        "config": {"device": "cpu"},
        "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        "python_version": manifest["python"],
    }
    data, code = "data", "code" if manifest["format"] == "code" else None
    # The bare graph refuses `eval()`, but it alone loads where MLflow is told to run no code.
    may_run_code = os.environ.get(_ALLOW_CODE, "true").lower() not in ("false", "0")
    if may_run_code and (package / "data" / "native").is_dir():
        data, code = "data/native", "code"
    pytorch = {"model_data": data, "pytorch_version": manifest["torch"], "code": code}
    flavors = {"python_function": pyfunc, "pytorch": pytorch}
    return flavors | {"transformers": manifest["flavor"]} if "flavor" in manifest else flavors


def _write_environment(folder: Path, manifest: dict[str, Any]) -> None:
    requirements = manifest["requirements"]
    if not any(re.match(r"mlflow(?![\w.\-])", line, re.IGNORECASE) for line in requirements):
        requirements = [f"mlflow=={mlflow.__version__}", *requirements]
    python_env = {
        "python": manifest["python"],
        "build_dependencies": ["pip", "setuptools", "wheel"],
        "dependencies": ["-r requirements.txt"],
    }
    conda = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={manifest['python']}", "pip", {"pip": requirements}],
    }
    texts = {
        "requirements.txt": "".join(f"{line}\n" for line in requirements),
        "python_env.yaml": yaml.safe_dump(python_env),
        "conda.yaml": yaml.safe_dump(conda),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
