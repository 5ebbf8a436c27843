"""The owner of a run's checkpoints."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from trackstop.checkpoints import statefile
from trackstop.checkpoints.files import (
    Checkpoint,
    Details,
    FrozenLinks,
    Kind,
    list_checkpoints,
    newest,
    read_header,
)
from trackstop.checkpoints.frozen import FrozenWeights
from trackstop.checkpoints.keep import Keep
from trackstop.checkpoints.resume_point import ResumePoint
from trackstop.checkpoints.resume_state import ResumeState, TrainedObjects
from trackstop.checkpoints.retention import FileJournal, Retention
from trackstop.checkpoints.snapshot import Snapshot
from trackstop.checkpoints.weights import put_weights, weights_of
from trackstop.checkpoints.writer import CheckpointWriter, Write
from trackstop.controllers.combined import Best
from trackstop.controllers.comparison import Mode, beats
from trackstop.errors import TrackstopError
from trackstop.model.ranks import Ranks
from trackstop.model.shards import is_sharded


class CheckpointManager:
    """Saves and restores weights and the resume state. Every rank makes the same calls.

    Replicas are saved by rank 0 alone, and shards by the rank that holds them. Each rank saves
    its own random state and extra objects, or sends them to rank 0 if they share no disk.

    Args:
        objects: What is saved.
        ranks: This process's place among the ranks.
        folder: The run's folder.
        journal: Where rank 0 announces the files; None elsewhere, and if nothing is trained.
        keep: Which weights are kept.
        resumable: Whether resume states are saved.

    Attributes:
        is_sharded: Whether each rank holds a part of the weights.
    """

    def __init__(
        self,
        objects: TrainedObjects,
        ranks: Ranks,
        folder: Path,
        journal: FileJournal | None,
        keep: Keep,
        *,
        resumable: bool,
    ) -> None:
        self._objects, self._model = objects, objects.model
        self._ranks, self._folder, self._top = ranks, folder, keep.top
        _require_storable_extra_state(self._model)
        self.is_sharded = ranks.world > 1 and any(map(is_sharded, self._model.parameters()))
        self._holds_weights = ranks.lead or self.is_sharded
        has_parts = ranks.world > 1 and (self.is_sharded or resumable)
        self._all_ranks_write = has_parts and ranks.all_see(folder)
        if self.is_sharded and not self._all_ranks_write:
            raise TrackstopError(
                f"Not every rank can see {folder}. A sharded model needs a shared file system: "
                "pass directory= with a folder that all machines mount."
            )
        self._retention = Retention(folder, journal) if journal else None
        self._serial = ranks.from_lead(self._take_stock)
        self._point = ResumePoint(folder)
        self._has_saved = False
        self._top_values: list[float] = []
        self._frozen = FrozenWeights(self._model, folder)
        never_skipped: list[Kind] = ["top", "last"]
        if self._all_ranks_write:  # A checkpoint is whole only with every rank's part.
            never_skipped += ["best", "state"]
        elif keep.top > 1:
            never_skipped.append("best")
        self._writer = CheckpointWriter(
            self._retain, self._frozen, part=ranks.rank, never_skipped=never_skipped
        )

    @property
    def write_error(self) -> Exception | None:
        """After `flush`: why the best weights are not on disk, if they are not."""
        return self._writer.error

    def prepare(self) -> None:
        """Training is about to begin: get ready for the first best in the background."""
        if self._top > 1:
            self._top_values = self._ranks.from_lead(
                lambda: [each.best().value for each in self._point.best_checks()]
            )
        if self._ranks.lead and not self.is_sharded:
            self._writer.reserve(self._frozen.begin(weights_of(self._model)))

    def is_among_best(self, value: float, mode: Mode) -> bool:
        """Whether `Keep` wants the weights of a check with this value, which is not the best."""
        if self._top == 1:
            return False
        values = sorted(self._top_values, reverse=mode == "max")[: self._top]
        return beats(value, values[-1] if len(values) == self._top else None, mode)

    def save_best(
        self, best: Best, details: Details | None = None, validated: Mapping[str, Any] | None = None
    ) -> None:
        """Copy the weights as they are now, but for the `validated` ones that were swapped out."""
        self._save_weights("best", best, details, validated)

    def save_runner_up(
        self, check: Best, details: Details, validated: Mapping[str, Any] | None
    ) -> None:
        """The same for a check that `is_among_best`."""
        self._save_weights("top", check, details, validated)

    def save_last(self, details: Details) -> None:
        """Copy the weights that training has ended with."""
        self._save_weights("last", None, details, None)

    def restore_best(self) -> None:
        """Put the best weights back, on every rank."""
        if self.is_sharded:
            put_weights(self._model, self.best_weights())
        else:  # If they do not fit, every rank raises.
            self._ranks.from_lead(lambda: put_weights(self._model, self.best_weights()))
        if self._ranks.world > 1:  # Even a sharded model has buffers that each rank keeps whole.
            tensors = weights_of(self._model).values()
            self._ranks.copy_from_lead(t for t in tensors if not is_sharded(t))

    def best_weights(self) -> dict[str, Any]:
        """The best weights as this rank holds them: from memory, or after a resume from disk.

        Frozen weights that have not changed are the model's own tensors. So are all, if there was
        no memory for a copy: they are then read into the model.
        """
        best = self._writer.best
        if best and best.snapshot:
            self._frozen.confirm(best.frozen)
            frozen = self._frozen_weights(best.frozen.links)
            return frozen | best.frozen.changed | dict(best.snapshot.state())
        if best:  # There was no memory for a copy.
            file = best.checkpoint.file(self._ranks.rank, best.parts)
        elif (checkpoint := self._point.best()) is None:
            raise TrackstopError(f"The best weights have gone from {self._folder}.")
        elif len(files := checkpoint.files()) > 1:
            return statefile.read_weights(files)
        else:
            file = files[0]
        frozen = self._frozen_weights(read_header(file).get("frozen", {}))
        if best:
            return frozen | dict(statefile.read_into(file, weights_of(self._model)))
        return frozen | dict(statefile.read(file))

    def best_file(self) -> Path | None:
        """Wait until the best weights are written, and return their file if they have just one."""
        self._writer.flush()
        checkpoint = None if self.write_error else newest(self._folder, "best")
        return checkpoint.file() if checkpoint and checkpoint.file().exists() else None

    def stored_best(self) -> Best | None:
        """The check whose weights an earlier process left on disk."""

        def read() -> Best | None:
            checkpoint = self._point.best()
            return checkpoint.best() if checkpoint else None

        return self._ranks.from_lead(read)

    def stored_details(self) -> Details:
        """What the weights of `stored_best` say of their model."""

        def read() -> Details:
            checkpoint = self._point.best()
            return checkpoint.details() if checkpoint else {}

        return self._ranks.from_lead(read)

    def join_shards(self, best: Best, details: Details | None = None) -> None:
        """After `restore_best`, replace the shards of the best weights by one whole file."""
        if not self.is_sharded:
            return
        from torch.distributed.checkpoint import state_dict as dcp

        options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole = dcp.get_model_state_dict(self._model, options=options)
        self._writer.flush()
        self._ranks.gather("the end of the block", None)  # No shard is still being written.
        checkpoint = self._next_checkpoint("best")
        if self._ranks.lead:
            write = Write(checkpoint, asdict(best), details=self._with_top(details))
            self._writer.submit(write, whole)

    def save_state(self, progress: Mapping[str, object]) -> None:
        """Copy everything that a resume needs, with the run's own `progress`."""
        state = self._objects.collect(progress, with_model=self._holds_weights)
        write = Write(self._next_checkpoint("state"))
        if self._all_ranks_write:
            write.parts = self._ranks.world
        elif self._ranks.world > 1:
            own = None if self._ranks.lead else Snapshot.without_copy(state).state()
            state["other_ranks"] = self._ranks.to_lead("the end of an epoch", own)[1:]
            if not self._ranks.lead:
                return
        if self._holds_weights:
            state["model"], write.frozen = self._frozen.split("state", state["model"])
        self._writer.submit(write, state)

    def find_resume_point(self) -> None:
        """Go back to the newest whole state. What was saved after it is of an unfinished epoch."""
        self._point = self._ranks.from_lead(lambda: ResumePoint.of_newest_state(self._folder))

    def read_state(self) -> ResumeState | None:
        """The state at the resume point, if there is one."""
        if (state := self._point.state) is None:
            return None
        if self._ranks.world > 1 and not self._all_ranks_write:
            return self._point.read_through_lead(self._ranks, self._frozen_weights)
        if self.is_sharded and (parts := len(state.files())) != self._ranks.world:
            raise TrackstopError(
                f"This run was sharded over {parts} ranks, and now has {self._ranks.world}. "
                "Resume it with as many as before, or start afresh under another resume key."
            )
        return ResumeState.read(state, self._ranks.rank, self._frozen_weights)

    def forget_resume_point(self) -> None:
        """Nothing is trained after all, so what is on disk stands."""
        self._point = ResumePoint(self._folder)

    def discard_unfinished(self) -> None:
        """Delete the checkpoints of the repeated epoch. Until now they were all there was."""
        if self._point.unfinished and self._retention:
            self._retention.discard(self._point.unfinished)
        self._point.unfinished = []

    def flush(self) -> None:
        """Wait for this rank's writes."""
        self._writer.flush()

    def write_best_again(self) -> None:
        """The run's folder has been deleted and made anew."""
        self._writer.write_best_again()

    def finish(self) -> None:
        """Wait for the writes and announce them. After this the journal hears of no more files."""
        try:
            self._writer.flush()
            self._retain()  # Another rank may have been the last to write its part.
        finally:
            if self._retention:
                self._retention.close()

    def close(self) -> None:
        """Free the buffers."""
        self._writer.close()
        self._frozen.close()

    def _save_weights(
        self,
        kind: Kind,
        check: Best | None,
        details: Details | None,
        validated: Mapping[str, Any] | None,
    ) -> None:
        write = Write(self._next_checkpoint(kind), asdict(check) if check else {})
        write.details = self._with_top(details)
        if check and self._top > 1:
            self._top_values.append(check.value)
        if self._holds_weights:
            write.parts = self._ranks.world if self.is_sharded else 1
            weights = weights_of(self._model, validated)
            trained, write.frozen = self._frozen.split(kind, weights, validated or ())
            self._writer.submit(write, trained)

    def _with_top(self, details: Details | None) -> Details | None:
        return {**details, "top": self._top} if details and self._top > 1 else details

    def _frozen_weights(self, links: FrozenLinks) -> dict[str, Any]:
        return self._frozen.weights(links, weights_of(self._model)) if links else {}

    def _take_stock(self) -> int:
        """Announce what an earlier process has left, and return the highest serial so far."""
        self._retain()
        return max((each.serial for each in list_checkpoints(self._folder)), default=0)

    def _retain(self) -> None:
        if self._retention:
            self._retention.update()

    def _next_checkpoint(self, kind: Kind) -> Checkpoint:
        self.discard_unfinished()
        if self._retention and not self._has_saved and (last := newest(self._folder, "last")):
            self._retention.discard([last])  # Training has gone on from an earlier ending.
        self._has_saved = True
        self._serial += 1
        return Checkpoint.at(self._folder, kind, self._serial)


def _require_storable_extra_state(model: nn.Module) -> None:
    """Raise on entry what the first best would otherwise raise, an epoch later."""
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            statefile.pack(
                module.get_extra_state(), {}, f"The extra state of {name or 'the model'}"
            )
