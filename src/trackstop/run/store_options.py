"""Where a run's records go, and under which names."""

import hashlib
import json
import os
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trackstop.errors import require, require_choice, require_number, require_text
from trackstop.journal.folder import resolve_directory
from trackstop.journal.records import FORMAT
from trackstop.run import origin
from trackstop.run.params import flatten
from trackstop.store import names
from trackstop.store.uris import configured_uri, redact, resolve_uri

_LONGEST_LABEL = 250


@dataclass(frozen=True)
class Destination:
    """The options of `track` that concern MLflow and the local files, validated."""

    experiment: str | None
    name: str | None
    tags: Mapping[str, Any] | None
    dataset: str | None
    resume: str | None
    run_id: str | None
    nested: bool
    tracking_uri: str | os.PathLike[str] | None
    offline: bool
    directory: str | os.PathLike[str] | None
    timeout: float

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
            require(
                isinstance(place, str | os.PathLike | None), option, place, "a string or a path"
            )
        shown = redact(os.fspath(self.tracking_uri or ""))
        require(not re.match(r"[\w.-]+:\d+(/|$)", shown), "tracking_uri", shown, f"http://{shown}")
        require_choice("nested", self.nested, (True, False))
        require_choice("offline", self.offline, (True, False))
        require_number("timeout", self.timeout, 0)
        flatten("tags", self.tags)
        object.__setattr__(self, "nested", bool(self.nested))  # They may be NumPy's.
        object.__setattr__(self, "timeout", float(self.timeout))

    def start_record(self, uri: str) -> dict[str, Any]:
        """The fields of the start record that say where the run belongs."""
        place = origin.placement(uri, self.run_id, self.nested)
        experiment, experiment_id = self.experiment, None
        if experiment is None and place["host_run"] is None:
            experiment, experiment_id = origin.default_experiment()
        adopts = place["host_run"] is not None and not place["nested"]
        tags = {} if adopts else origin.source_tags()
        if adopts and self.name:
            tags["mlflow.runName"] = self.name
        # An offline run that names no store goes wherever `sync` is later pointed.
        unbound = self.offline and configured_uri(self.tracking_uri) is None
        return {
            "format": FORMAT,
            "token": uuid.uuid4().hex,
            "tracking_uri": None if unbound else redact(uri),
            "experiment": experiment,
            "experiment_id": experiment_id,
            "name": self.name,
            "tags": tags | flatten("tags", self.tags),
            "dataset": self.dataset,
            "resume_key": self.resume,
            **place,
        }

    def uri(self) -> str:
        """The store, with its credentials."""
        return resolve_uri(self.tracking_uri)

    def folder(self, start: Mapping[str, Any], name: str | None = None) -> Path:
        """The run's folder. A resume key has the same one each time, within its experiment."""
        if name is None and self.resume is None:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{start['token'][:12]}"
        elif name is None:
            identity = json.dumps([start["experiment"], start["experiment_id"], self.resume])
            digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
            readable = re.sub(r"[^A-Za-z0-9]+", "-", self.resume or "")[:40]
            name = f"key-{readable}-{digest}"
        return resolve_directory(self.directory) / Path(name).name
