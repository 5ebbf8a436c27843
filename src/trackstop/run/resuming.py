"""Whether a run can go on, and from which files: its folder's, or those in MLflow."""

import logging
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from trackstop.checkpoints.files import Checkpoint, newest, whole_checkpoints
from trackstop.errors import TrackstopError
from trackstop.journal import records
from trackstop.journal.folder import RunFolder
from trackstop.journal.history import History
from trackstop.run.params import differences
from trackstop.run.store_options import StoreOptions
from trackstop.shipper.client import ShipperClient
from trackstop.shipper.messages import Takeover
from trackstop.store.changes import Changes, refused_changes

_log = logging.getLogger("trackstop")


def find_state(
    folder: RunFolder,
    history: History,
    store: StoreOptions,
    shipper: ShipperClient,
    start: records.Start,
    resume: records.Resume,
) -> tuple[History, records.Resume]:
    """Make the folder of a resume key hold the run as it stands; return its history and `resume`.

    Raises:
        TrackstopError: The run is alive elsewhere, has other settings, or its files are damaged.
    """
    if history.start:
        accepted_changes(history, start, store.ignore, restored=False)
        if not (history.resumable or store.extend):
            return history, resume
    damaged = _damaged_checkpoints(folder)
    state = newest(folder.path, "state")
    is_spoilt = any(state is None or _goes_with(each, state) for each in damaged)
    lacks_state = bool(history.start and not history.resumable and state is None)
    order = Takeover(start, resume, store.ignore, store.extend, is_spoilt or lacks_state)
    resumes = shipper.take_over(order, has_folder=history.start is not None)
    if resumes is not None:
        history, resume = folder.history(), replace(resume, resumes=resumes)
        damaged = _damaged_checkpoints(folder) if damaged else {}
    _fall_back(folder, damaged)
    if (
        history.start
        and not history.resumable
        and store.extend
        and not newest(folder.path, "state")
    ):
        raise TrackstopError(
            f"The run of resume={store.key!r} has finished, and its last state has not been kept, "
            "so it cannot be extended. To keep it, pass extend=True from the start. To go on from "
            "its best weights, use ts.load_weights and another key."
        )
    return history, resume


def accepted_changes(
    history: History, now: records.Start, ignore: Collection[str], *, restored: bool
) -> Changes:
    """How the params differ from those so far. Only limits may, and those to `ignore`."""
    assert history.start
    changed = differences(
        history.params | {"dataset=": str(history.start.dataset)},
        now.params | {"dataset=": str(now.dataset)},
    )
    if restored:  # The optimizer comes out of a checkpoint, with its rates as they had become.
        changed = {key: values for key, values in changed.items() if "optimizer." not in key}
    if refused := refused_changes(changed, ignore):
        lines = (f"  {key}: {old} -> {new}"[:200] for key, (old, new) in refused.items())
        way_out = "" if restored else " and what ts.Resume(key, ignore=...) names"
        raise TrackstopError(
            "This run cannot be resumed, because its settings have changed:\n"
            + "\n".join(lines)
            + "\nPut them back, or start a new run under another resume key. Only stop rules, "
            f"patience, and epoch or step limits may change{way_out}."
        )
    return changed


def _damaged_checkpoints(folder: RunFolder) -> dict[Checkpoint, Path]:
    """Those that fail their checksum, each with the file at fault."""
    files = {each: each.damaged_file() for each in whole_checkpoints(folder.path)}
    return {each: file for each, file in files.items() if file}


def _goes_with(checkpoint: Checkpoint, state: Checkpoint) -> bool:
    """Whether a resume from `state` needs it."""
    is_earlier_best = checkpoint.kind in ("best", "top") and checkpoint.serial < state.serial
    return is_earlier_best or checkpoint == state


def _fall_back(folder: RunFolder, damaged: dict[Checkpoint, Path]) -> None:
    """Delete damaged checkpoints that the newest whole state can do without."""
    if not damaged:
        return
    whole = whole_checkpoints(folder.path)
    state = next((each for each in whole if each.kind == "state" and each not in damaged), None)
    for checkpoint, file in damaged.items():
        is_needed = _goes_with(checkpoint, state) if state else checkpoint.kind == "state"
        if is_needed:
            raise TrackstopError(
                f"This run cannot go on, because {file} is damaged, and no older or uploaded "
                "state can replace it. Restore that file, or delete the state-* folders beside it "
                "to train this run again from its beginning."
            )
    for checkpoint, file in damaged.items():
        _log.warning("trackstop: %s is damaged, so the run goes on from before it.", file)
        checkpoint.remove()
