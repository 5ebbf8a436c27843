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
from trackstop.journal.records import Saving, Start
from trackstop.run.params import flatten
from trackstop.run.resume import Resume
from trackstop.store import names
from trackstop.store.uris import redact

_LONGEST_LABEL = 250


class _NotGiven(float):
    """A default that can be told from the same number when a user gives it."""


USUAL_UPLOAD_SECONDS = _NotGiven(300)


@dataclass(frozen=True)
class StoreOptions:
    """Where a run is recorded, and under which names. Building it validates them."""

    experiment: str | None
    name: str | None
    tags: Mapping[str, object] | None
    dataset: str | None
    resume: str | Resume | None
    upload_every: float | None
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
        labels = {
            "name": self.name,
            "dataset": self.dataset,
            "resume": self.key,
            "run_id": self.run_id,
        }
        for option, label in labels.items():
            if label is not None:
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
        if self.upload_every is not None:
            require_number("upload_every", self.upload_every, 0)
        flatten("tags", self.tags)
        object.__setattr__(self, "nested", bool(self.nested))  # They may be NumPy's.
        object.__setattr__(self, "strict", None if self.strict is None else bool(self.strict))
        object.__setattr__(self, "timeout", float(self.timeout))

    @property
    def key(self) -> str | None:
        """The resume key."""
        return self.resume.key if isinstance(self.resume, Resume) else self.resume

    @property
    def extend(self) -> bool:
        """Whether a run that has finished is trained on."""
        return isinstance(self.resume, Resume) and self.resume.extend

    @property
    def ignore(self) -> tuple[str, ...]:
        """The params that a resume may change."""
        return tuple(self.resume.ignore) if isinstance(self.resume, Resume) else ()

    @property
    def saving(self) -> Saving:
        """What the shipper is to keep in MLflow while the run trains."""
        every = None if self.upload_every is None else float(self.upload_every)
        return Saving(every, self.upload_every is not USUAL_UPLOAD_SECONDS, self.extend)

    def folder(self, start: Start, name: str | None = None) -> RunFolder:
        """The run's folder: the one called `name`, that of its resume key, or a new one."""
        if name is None and self.key is not None:
            identity = json.dumps([start.experiment, start.experiment_id, self.key])
            digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
            readable = re.sub(r"[^A-Za-z0-9]+", "-", self.key)[:40]
            name = f"key-{readable}-{digest}"
        elif name is None:
            name = new_folder_name(start.token)
        return RunFolder(resolve_directory(self.directory) / Path(name).name)
