"""What Databricks and Unity Catalog would refuse only after training."""

from trackstop.errors import require
from trackstop.journal.records import Start
from trackstop.packaging.options import Register
from trackstop.store.uris import has_unity_catalog, is_databricks


def require_fitting_names(uri: str, start: Start, register: Register | None) -> None:
    """Raise a ValueError for an experiment or a model name that the store at `uri` cannot have."""
    if is_databricks(uri) and not (start.experiment_id or start.host_run):
        is_path = (start.experiment or "").startswith("/")
        require(
            is_path, "experiment", start.experiment, "a workspace path, such as '/Shared/digits'"
        )
    if register and has_unity_catalog(uri):
        parts = register.name.split(".")
        is_full = len(parts) == 3 and all(parts) and " " not in register.name
        require(is_full, "register", register.name, "catalog.schema.model for Unity Catalog")
