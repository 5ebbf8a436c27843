"""The owner of a run's checkpoints."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from trackstop.checkpoints import statefile
from trackstop.checkpoints.files import Checkpoint, Details, Kind, list_checkpoints, newest
from trackstop.checkpoints.resume_state import ResumeState, TrainedObjects
from trackstop.checkpoints.retention import FileJournal, Retention
from trackstop.checkpoints.weights import put_weights, weights_of
from trackstop.checkpoints.writer import CheckpointWriter
from trackstop.controllers.combined import Best
from trackstop.errors import TrackstopError
from trackstop.model.ranks import Ranks
from trackstop.model.shards import is_sharded


class CheckpointManager:
    """Saves and restores the best weights and the resume state. Every rank makes the same calls.

    Replicas are saved by rank 0 alone, and shards by the rank that holds them. Each rank saves
    its own random state and extra objects.

    Args:
        objects: What is saved.
        ranks: This process's place among the ranks.
        folder: The run's folder.
        journal: Where rank 0 announces the files; None elsewhere, and if nothing is trained.
        resumable: Whether resume states are saved.
    """

    def __init__(
        self,
        objects: TrainedObjects,
        ranks: Ranks,
        folder: Path,
        journal: FileJournal | None,
        *,
        resumable: bool,
    ) -> None:
        self._objects, self._model = objects, objects.model
        self._ranks, self._folder = ranks, folder
        _require_storable_extra_state(self._model)
        self._sharded = ranks.world > 1 and any(map(is_sharded, self._model.parameters()))
        self._holds_weights = ranks.lead or self._sharded
        all_ranks_write = ranks.world > 1 and (self._sharded or resumable)
        if all_ranks_write and not all(ranks.gather("ts.track", folder.is_dir())):
            raise TrackstopError(
                f"Not every rank can see {folder}. Resume and sharded models need a shared file "
                "system: pass directory= with a folder that all machines mount."
            )
        self._retention = Retention(folder, journal) if journal else None
        self._serial = ranks.from_lead(self._take_stock)
        self._resumed_state: Checkpoint | None = None
        self._unfinished: list[Checkpoint] = []  # Those of the epoch that a resume repeats.
        self._writer = CheckpointWriter(self._retain, part=ranks.rank, lockstep=all_ranks_write)
        if ranks.lead and not self._sharded:
            self._writer.reserve(weights_of(self._model))

    @property
    def write_error(self) -> Exception | None:
        """After `flush`: why the best weights are not on disk, if they are not."""
        return self._writer.error

    def save_best(
        self, best: Best, details: Details | None = None, validated: Mapping[str, Any] | None = None
    ) -> None:
        """Copy the weights as they are now, but for the `validated` ones that were swapped out."""
        checkpoint = self._next_checkpoint("best")
        if self._holds_weights:
            parts = self._ranks.world if self._sharded else 1
            weights = weights_of(self._model, validated)
            self._writer.submit(checkpoint, weights, asdict(best), parts, details)

    def restore_best(self) -> None:
        """Put the best weights back, on every rank."""
        if self._sharded:
            put_weights(self._model, self.best_weights())
        else:  # If they do not fit, every rank raises.
            self._ranks.from_lead(lambda: put_weights(self._model, self.best_weights()))
        if self._ranks.world > 1:  # Even a sharded model has buffers that each rank keeps whole.
            tensors = weights_of(self._model).values()
            self._ranks.copy_from_lead(t for t in tensors if not is_sharded(t))

    def best_weights(self) -> dict[str, Any]:
        """The best weights as this rank holds them: from memory, or after a resume from disk."""
        if self._writer.best is not None:
            weights: dict[str, Any] = self._writer.best.state()
            return weights
        checkpoint = self._best_on_disk()
        if checkpoint is None:
            raise TrackstopError(f"The best weights have gone from {self._folder}.")
        return statefile.read_weights(checkpoint.files())

    def stored_best(self) -> Best | None:
        """The check whose weights an earlier process left on disk."""

        def read() -> Best | None:
            checkpoint = self._best_on_disk()
            return checkpoint.best() if checkpoint else None

        return self._ranks.from_lead(read)

    def stored_details(self) -> Details:
        """What the weights of `stored_best` say of their model."""

        def read() -> Details:
            checkpoint = self._best_on_disk()
            return checkpoint.details() if checkpoint else {}

        return self._ranks.from_lead(read)

    def join_shards(self, best: Best, details: Details | None = None) -> None:
        """After `restore_best`, replace the shards of the best weights by one whole file."""
        if not self._sharded:
            return
        from torch.distributed.checkpoint import state_dict as dcp

        options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole = dcp.get_model_state_dict(self._model, options=options)
        self._writer.flush()
        self._ranks.gather("the end of the block", None)  # No shard is still being written.
        checkpoint = self._next_checkpoint("best")
        if self._ranks.lead:
            self._writer.submit(checkpoint, whole, asdict(best), details=details)

    def save_state(self, progress: Mapping[str, object]) -> None:
        """Copy everything that a resume needs, with the run's own `progress`."""
        state = self._objects.collect(progress, with_model=self._holds_weights)
        self._writer.submit(self._next_checkpoint("state"), state, {}, self._ranks.world)

    def find_resume_point(self) -> None:
        """Go back to the newest whole state. What was saved after it is of an unfinished epoch."""

        def find() -> tuple[Checkpoint | None, list[Checkpoint]]:
            state, found = newest(self._folder, "state"), list_checkpoints(self._folder)
            return state, [each for each in found if state is None or each.serial > state.serial]

        self._resumed_state, self._unfinished = self._ranks.from_lead(find)

    def read_state(self) -> ResumeState | None:
        """The state at the resume point, if there is one."""
        if self._resumed_state is None:
            return None
        parts = len(self._resumed_state.files())
        if self._sharded and parts != self._ranks.world:
            raise TrackstopError(
                f"This run was sharded over {parts} ranks, and now has {self._ranks.world}. "
                "Resume it with as many as before, or start afresh under another resume key."
            )
        return ResumeState.read(self._resumed_state, self._ranks.rank)

    def discard_unfinished(self) -> None:
        """Delete the checkpoints of the repeated epoch. Until now they were all there was."""
        if self._unfinished and self._retention:
            self._retention.discard(self._unfinished)
        self._unfinished = []

    def flush(self) -> None:
        """Wait for this rank's writes."""
        self._writer.flush()

    def finish(self) -> None:
        """Wait for the writes and announce them. After this the journal hears of no more files."""
        try:
            self._writer.flush()
            self._retain()  # Another rank may have been the last to write its part.
        finally:
            if self._retention:
                self._retention.freeze()

    def close(self) -> None:
        """Free the buffers."""
        self._writer.close()

    def _take_stock(self) -> int:
        """Announce what an earlier process has left, and return the highest serial so far."""
        self._retain()
        return max((each.serial for each in list_checkpoints(self._folder)), default=0)

    def _retain(self) -> None:
        if self._retention:
            self._retention.update()

    def _next_checkpoint(self, kind: Kind) -> Checkpoint:
        self.discard_unfinished()
        self._serial += 1
        return Checkpoint.at(self._folder, kind, self._serial)

    def _best_on_disk(self) -> Checkpoint | None:
        if self._resumed_state is None and self._unfinished:
            return None  # No epoch was finished, so training starts from the beginning.
        return newest(self._folder, "best", before=self._resumed_state)


def _require_storable_extra_state(model: nn.Module) -> None:
    """Raise on entry what the first best would otherwise raise, an epoch later."""
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            statefile.pack(
                module.get_extra_state(), {}, f"The extra state of {name or 'the model'}"
            )
