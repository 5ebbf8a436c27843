"""The options of `track` that concern MLflow and the local files."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trackstop.errors import require, require_choice, require_number, require_text
from trackstop.journal.folder import RunFolder, new_folder_name, resolve_directory
from trackstop.journal.records import Start
from trackstop.run.params import flatten
from trackstop.store import names
from trackstop.store.uris import redact

_LONGEST_LABEL = 250


@dataclass(frozen=True)
class StoreOptions:
    """Where a run is recorded, and under which names. Building it validates them."""

    experiment: str | None
    name: str | None
    tags: Mapping[str, object] | None
    dataset: str | None
    resume: str | None
    run_id: str | None
    nested: bool
    tracking_uri: str | os.PathLike[str] | None
    offline: bool
    directory: str | os.PathLike[str] | None
    timeout: float
    strict: bool | None
    system_metrics: bool | None

    def __post_init__(self) -> None:
        if self.experiment is not None:
            names.require_experiment_name(self.experiment)
        for option in ("name", "dataset", "resume", "run_id"):
            if (label := getattr(self, option)) is not None:
                require_text(option, label)
                ok = len(label) <= _LONGEST_LABEL and label.isprintable()
                require(ok, option, label, f"one line of at most {_LONGEST_LABEL} characters")
        for option in ("tracking_uri", "directory"):
            place = getattr(self, option)
            ok = isinstance(place, str | os.PathLike | None)
            require(ok, option, place, "a string or a path")
        shown = redact(os.fspath(self.tracking_uri or ""))
        lacks_scheme = re.match(r"[\w.-]+:\d+(/|$)", shown)
        require(not lacks_scheme, "tracking_uri", shown, f"http://{shown}")
        require_choice("nested", self.nested, (True, False))
        require_choice("offline", self.offline, (True, False))
        require_choice("strict", self.strict, (None, True, False))
        require_choice("system_metrics", self.system_metrics, (None, True, False))
        require_number("timeout", self.timeout, 0)
        flatten("tags", self.tags)
        object.__setattr__(self, "nested", bool(self.nested))  # They may be NumPy's.
        object.__setattr__(self, "strict", None if self.strict is None else bool(self.strict))
        object.__setattr__(self, "timeout", float(self.timeout))

    def folder(self, start: Start, name: str | None = None) -> RunFolder:
        """The run's folder: the one called `name`, that of its resume key, or a new one."""
        if name is None and self.resume is not None:
            identity = json.dumps([start.experiment, start.experiment_id, self.resume])
            digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
            readable = re.sub(r"[^A-Za-z0-9]+", "-", self.resume)[:40]
            name = f"key-{readable}-{digest}"
        elif name is None:
            name = new_folder_name(start.token)
        return RunFolder(resolve_directory(self.directory) / Path(name).name)
