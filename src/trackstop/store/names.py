"""The names that trackstop stores in MLflow, and MLflow's rules for names."""

import hashlib
import posixpath
import re

from trackstop.errors import require, require_text

PREFIX = "trackstop."

# Tags of a run. A model version carries MONITOR, MODE, DATASET, STOP_REASON, BEST_VALUE,
# BEST_EPOCH, FORMAT, TOKEN and MODEL_ID too.
TOKEN = "trackstop.token"
MONITOR = "trackstop.monitor"
MODE = "trackstop.mode"
DATASET = "trackstop.dataset"
FINGERPRINT = "trackstop.fingerprint"
STOP_REASON = "trackstop.stop_reason"
BEST_VALUE = "trackstop.best_value"
BEST_STEP = "trackstop.best_step"
BEST_EPOCH = "trackstop.best_epoch"
MODEL_NAME = "trackstop.model_name"
MODEL_VERSION = "trackstop.model_version"
WEIGHTS = "trackstop.weights"
MODEL_ID = "trackstop.model_id"
FORMAT = "trackstop.format"
NOT_REGISTERED = "trackstop.not_registered"
RESUME_KEY = "trackstop.resume_key"
RESUMES = "trackstop.resumes"
CHANGED = "trackstop.changed."
EPOCHS = "trackstop.epochs"
STEPS = "trackstop.steps"
EARLIER_ROWS = "trackstop.earlier_rows."
REFUSED = "trackstop.refused"
HOLDER = "trackstop.holder."

# Tags of a run's provenance. Where a resume's differ, they stand again after RESUMED.
COMMAND = "trackstop.command"
CHANGED_FILES = "trackstop.git.changed_files"
PYTHON = "trackstop.python"
TORCH = "trackstop.torch"
PLATFORM = "trackstop.platform"
CPU = "trackstop.cpu"
MEMORY = "trackstop.memory"
GPU = "trackstop.gpu"
RESUMED = "trackstop.resumed."

# Artifacts of a run.
CHECKPOINTS = "checkpoint"
SAVED_COPIES = "checkpoint/saved"
NOTES = "trackstop"

# Endings from which a run can be resumed.
CUT_SHORT = ("error", "interrupted", "killed", "superseded")
# Endings after which a run's model is neither registered nor promoted.
INELIGIBLE = (*CUT_SHORT, "pruned")

LONGEST_VALUE = {"params": 6000, "tags": 8000}
_MAX_KEY = 250
_KEY = re.compile(r"[/\w.\- :]+")


def mlflow_key(key: str) -> str:
    """Return `key` if MLflow takes it as a metric, param or tag key, else a stand-in.

    The stand-in depends on the key alone, so it is the same in every run, and ends in a digest
    of the key, so distinct keys stay distinct.

    >>> mlflow_key("val/loss"), mlflow_key("acc@5")[:6]
    ('val/loss', 'acc_5-')
    """
    if len(key) <= _MAX_KEY and _KEY.fullmatch(key) and _is_plain_path(key):
        return key
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:8]
    parts = (re.sub(r"[^\w\-]+", "_", part).strip("_") for part in key.split("/"))
    return f"{'/'.join(filter(None, parts))[: _MAX_KEY - 9]}-{digest}"


def best_key(monitor: str) -> str:
    """The metric that holds the best value so far of `monitor`."""
    return mlflow_key(f"best_{monitor}")


def run_status(reason: str, *, has_best: bool) -> str:
    """The MLflow status of a run that ended for `reason`."""
    if reason in ("interrupted", "killed"):
        return "KILLED"
    hopeless = reason == "non_finite" and not has_best
    return "FAILED" if reason == "error" or hopeless else "FINISHED"


def require_model_name(option: str, name: str) -> None:
    """Refuse now a name that MLflow's registry would refuse after training."""
    require_text(option, name)
    ok = len(name) <= 256 and not re.search(r"[/:\x00]", name) and _is_plain_path(name)
    expected = "a model name of at most 256 characters, with no '/' or ':' and no leading '..'"
    require(ok, option, name, expected)


def require_experiment_name(name: str) -> None:
    """Refuse now a name that MLflow would refuse; its SQL column holds 256 characters."""
    require_text("experiment", name)
    ok = len(name) <= 256 and "\0" not in name
    require(ok, "experiment", name, "a name of at most 256 characters, with no NUL")


def _is_plain_path(name: str) -> bool:
    return posixpath.normpath(name) == name and name != "." and not name.startswith(("..", "/"))
