"""Frozen weights, which are written once a run and never copied in memory.

Nothing announces that a tensor has changed. torch counts most writes, but not one through `.data`
or NumPy. So at each checkpoint a stamp of that count and of some values is compared, and then a
digest of all values: at once where that is quick, and otherwise in the background.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trackstop.checkpoints import hub, statefile
from trackstop.checkpoints.files import FrozenLinks, frozen_file, list_frozen, read_header
from trackstop.checkpoints.frozen_value import FrozenValue
from trackstop.checkpoints.integrity import is_sound
from trackstop.errors import TrackstopError
from trackstop.journal.records import new_token
from trackstop.model.unwrap import plain_key, unwrap
from trackstop.system.priority import give_way

_log = logging.getLogger("trackstop")

_LEAST_BYTES = 2**20  # Fewer stay in each checkpoint, which is then one file.
_FILE_BYTES = 2**29  # A file's weights pass through the host's memory together.
_QUICK_BYTES = 2**25  # So many are read in a few milliseconds.
_MOST_WRITES = 3  # A weight that keeps changing goes into each checkpoint.
_SETTLING_SECONDS = 0.05
_NICENESS = 10


@dataclass(eq=False)
class _Stored:
    """A weight that lies in the frozen file `name`, and the `live` one that it was equal to."""

    name: str
    digest: str
    live: FrozenValue


@dataclass(eq=False)
class FrozenPart:
    """The frozen weights of one checkpoint.

    Attributes:
        stored: Those that lie in frozen files.
        changed: Copies of those that turned out to have changed, which the checkpoint holds.
        is_confirmed: Whether all values have been compared.
    """

    stored: dict[str, _Stored] = field(default_factory=dict)
    changed: dict[str, Any] = field(default_factory=dict)
    is_confirmed: bool = True

    @property
    def links(self) -> FrozenLinks:
        """What the checkpoint's header says of them."""
        return {key: (each.name, each.digest) for key, each in self.stored.items()}


class FrozenWeights:
    """Keeps the parameters of `model` that need no gradient in files of their own in `folder`."""

    def __init__(self, model: nn.Module, folder: Path) -> None:
        self._folder, self._revisions = folder, hub.cached_revisions(unwrap(model))
        named = unwrap(model).named_parameters(remove_duplicate=False)
        self._parameters = {plain_key(name): each for name, each in named}
        self._stored: dict[str, _Stored] = {}
        self._writes: Counter[str] = Counter()
        self._changed: dict[str, dict[str, FrozenValue]] = {}  # At the last save of each kind.
        self._early: threading.Thread | None = None
        self._confirming = threading.Lock()
        self._closed = False

    def begin(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Start writing, so that the first checkpoint need not wait; return the trained weights.

        Those on a GPU are left for that checkpoint, since a copy from another thread would break
        the capture of a CUDA graph.
        """
        frozen = self._unstored(self._frozen_keys(weights), weights)
        if sum(each.size for each in frozen.values()) < _LEAST_BYTES:
            return dict(weights)
        on_cpu = {key: each for key, each in frozen.items() if each.is_on_cpu}
        self._early = threading.Thread(target=self._store_early, args=[on_cpu])
        self._early.start()
        return {key: value for key, value in weights.items() if key not in frozen}

    def split(
        self, kind: str, weights: dict[str, Any], swapped: Collection[str] = ()
    ) -> tuple[dict[str, Any], FrozenPart]:
        """The weights that a checkpoint must copy, and those that lie in frozen files."""
        keys = [key for key in self._frozen_keys(weights) if key not in swapped]
        if not keys:
            return weights, FrozenPart()
        self._await_early()
        unstored = self._unstored(keys, weights)
        before, self._changed[kind] = self._changed.get(kind, {}), unstored
        # One that has changed is written again only once it has come to rest.
        self._store(
            {
                key: value
                for key, value in unstored.items()
                if self._writes[key] == 0
                or (
                    self._writes[key] < _MOST_WRITES
                    and key in before
                    and before[key].is_as_it_was()
                )
            }
        )
        known = self._stored.copy()
        stored = {key: known[key] for key in keys if key in known}
        part = FrozenPart(stored, is_confirmed=False)
        if sum(each.live.size for each in stored.values() if each.live.is_on_cpu) <= _QUICK_BYTES:
            for key in self._unlike_their_files(part):
                self._forget(key, part)
            part.is_confirmed = True
        return {key: value for key, value in weights.items() if key not in stored}, part

    def confirm(self, part: FrozenPart) -> None:
        """Compare all values, if that is still due. Any thread may ask."""
        with self._confirming:
            if not part.is_confirmed and (unlike := self._unlike_their_files(part)):
                time.sleep(_SETTLING_SECONDS)  # A write that is under way is counted at its end.
                # One whose stamp has changed too was written after the checkpoint.
                for key in (key for key in unlike if part.stored[key].live.is_as_it_was()):
                    part.changed[key] = part.stored[key].live.copy()
                    self._forget(key, part)
                if part.changed:
                    _log.warning(
                        "trackstop: the frozen %s was changed in a way that torch does not count, "
                        "such as through .data. This checkpoint has it as it was a moment after "
                        "the check. Change it under torch.no_grad() instead.",
                        list(part.changed)[:5],
                    )
            part.is_confirmed = True

    def rewrite_missing(self, part: FrozenPart) -> None:
        """Write the files again that have been deleted, from the weights in memory."""
        for name in {each.name for each in part.stored.values()}:
            if not (file := frozen_file(self._folder, name)).exists():
                held = {key: each for key, each in part.stored.items() if each.name == name}
                values = {key: each.live for key, each in held.items()}
                if not _write(
                    file, values, {key: each.digest for key, each in held.items()}, self._revisions
                ):
                    raise TrackstopError(f"{file} has gone, and its weights have changed since")

    def weights(self, links: FrozenLinks, live: Mapping[str, Any]) -> dict[str, Any]:
        """The linked weights: those of `live` that are still the same, and the rest from disk."""
        found = {}
        for key, (_, digest) in links.items():
            if (value := _readable(live.get(key))) and value.digest() == digest:
                found[key] = value.as_read()
        rest = {key: link for key, link in links.items() if key not in found}
        return found | statefile.read_frozen(rest, self._folder)

    def close(self) -> None:
        """Give up what is being written in the background, and let go of the weights."""
        self._closed = True
        self._await_early()
        self._stored, self._changed, self._parameters = {}, {}, {}

    def _frozen_keys(self, weights: Mapping[str, Any]) -> list[str]:
        keys = []
        for key, value in weights.items():
            # A tensor subclass, or a state dict of the model's own, hides the parameter.
            parameter = value if type(value) is nn.Parameter else self._parameters.get(key)
            is_frozen = parameter is not None and not parameter.requires_grad
            if is_frozen and not nn.parameter.is_lazy(value):
                keys.append(key)
        return keys

    def _unstored(self, keys: list[str], weights: Mapping[str, Any]) -> dict[str, FrozenValue]:
        """Those that no file holds as they are now, going by their stamps."""
        unstored = {}
        for key in keys:
            stored = self._stored.get(key)
            if stored and stored.live.is_still(weights[key]):
                continue
            self._stored.pop(key, None)
            if (value := _readable(weights[key])) is None:
                continue
            if stored and value.digest() == stored.digest:  # As after a `load_state_dict`.
                self._stored[key] = _Stored(stored.name, stored.digest, value)
            else:
                unstored[key] = value
        return unstored

    def _unlike_their_files(self, part: FrozenPart) -> list[str]:
        return [key for key, each in part.stored.items() if each.live.digest() != each.digest]

    def _forget(self, key: str, part: FrozenPart) -> None:
        """Its stamp has missed a change, so it is never trusted again."""
        del part.stored[key]
        self._stored.pop(key, None)
        self._writes[key] = _MOST_WRITES

    def _store_early(self, values: Mapping[str, FrozenValue]) -> None:
        give_way(_NICENESS)
        self._store(values)

    def _await_early(self) -> None:
        if self._early:
            self._early.join()
            self._early = None

    def _store(self, values: Mapping[str, FrozenValue]) -> None:
        """Find them in the files of an earlier process, or write them. What fails is copied."""
        if sum(each.size for each in values.values()) < _LEAST_BYTES:
            return
        self._writes.update(values.keys())
        digests = {key: each.digest() for key, each in values.items()}
        names = self._files_that_hold(digests)
        for keys in _in_files({key: each for key, each in values.items() if key not in names}):
            name = f"frozen-{new_token()[:12]}"
            group = {key: values[key] for key in keys}
            with suppress(OSError, RuntimeError):  # The checkpoint's own write reports a full disk.
                file = frozen_file(self._folder, name)
                if not self._closed and _write(
                    file, group, {key: digests[key] for key in keys}, self._revisions
                ):
                    names |= dict.fromkeys(keys, name)
        for key, name in names.items():
            self._stored[key] = _Stored(name, digests[key], values[key])

    def _files_that_hold(self, digests: Mapping[str, str]) -> dict[str, str]:
        names: dict[str, str] = {}
        for file in list_frozen(self._folder):
            with suppress(TrackstopError):
                held = read_header(file)["about"]
                keys = [key for key, digest in digests.items() if held.get(key) == digest]
                if keys and is_sound(file):
                    names |= dict.fromkeys(keys, file.parent.name)
        return names


def _readable(value: Any) -> FrozenValue | None:
    """None for what only a copy can get at, or not even that: the checkpoint then says so."""
    try:
        return FrozenValue(value)
    except TrackstopError:
        return None


def _in_files(values: Mapping[str, FrozenValue]) -> Iterator[list[str]]:
    """The keys for each file. Tied weights stay together."""
    tied: dict[object, list[str]] = {}
    for key, value in values.items():
        tied.setdefault(value.addresses, []).append(key)
    keys: list[str] = []
    size = 0
    for names in tied.values():
        if keys and size + values[names[0]].size > _FILE_BYTES:
            yield keys
            keys, size = [], 0
        keys += names
        size += values[names[0]].size
    if keys:
        yield keys


@torch.no_grad()
def _write(
    file: Path,
    values: Mapping[str, FrozenValue],
    digests: Mapping[str, str],
    revisions: list[hub.Revision],
) -> bool:
    """Write live weights, or where one of `revisions` has them, only that.

    Return False, and leave no file, unless they have these `digests`.
    """
    tensors: statefile.Tensors = {}
    weights = {key: each.value for key, each in values.items()}
    tree = statefile.pack(hub.referring_to_hub(weights, revisions), tensors)
    statefile.write(file, tree, statefile.on_host(tensors), digests)
    if is_sound(file) and all(each.digest() == digests[key] for key, each in values.items()):
        return True
    file.unlink()
    return False
