"""The user's model, optimizers and extra state: saving them, and putting them back."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trackstop.checkpoints import files as saves
from trackstop.checkpoints import statefile
from trackstop.checkpoints.extras import extra_state, load_extras, load_optimizer, optimizer_state
from trackstop.checkpoints.randomness import random_state, set_random_state
from trackstop.checkpoints.weights import is_sharded, put_weights, weights_of
from trackstop.checkpoints.writer import Keeper
from trackstop.controllers.combined import Best
from trackstop.errors import TrackstopError
from trackstop.model.ranks import Ranks


class Trainee:
    """What is being trained, on one rank. Every rank makes the same calls.

    Replicas are saved by rank 0 alone, and shards by the rank that holds them. Each rank saves
    its own random state and extra objects.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        extras: Mapping[str, Any],
        ranks: Ranks,
        folder: Path,
        *,
        resumable: bool,
    ) -> None:
        self._model, self._optimizers, self._extras = model, optimizers, extras
        self._ranks, self._folder = ranks, folder
        self._sharded = ranks.world > 1 and is_sharded(model)
        self._holds_weights = ranks.lead or self._sharded
        shared = ranks.world > 1 and (self._sharded or resumable)
        if shared and not all(ranks.gather("ts.track", folder.is_dir())):
            raise TrackstopError(
                f"Not every rank can see {folder}. Resume and sharded models need a shared file "
                "system: pass directory= with a folder that all machines mount."
            )
        found = ranks.from_lead(lambda: saves.saves(folder))
        serial = found[0].serial if found else 0
        self._keeper = Keeper(folder, serial=serial, part=ranks.rank, lockstep=shared)
        if ranks.lead and not self._sharded:
            self._keeper.prepare(weights_of(model))
        self._unfinished: list[saves.Save] = []
        self._state: saves.Save | None = None

    @property
    def unsaved(self) -> Exception | None:
        """After `flush`: why the best weights are not on disk, if they are not."""
        return self._keeper.error

    def keep_best(self, best: Best) -> None:
        """Copy the weights as they are now."""
        self.discard_unfinished()
        if self._holds_weights:
            parts = self._ranks.world if self._sharded else 1
            self._keeper.keep("best", weights_of(self._model), asdict(best), parts)
        else:
            self._keeper.skip()

    def restore_best(self) -> None:
        """Put the best weights back, on every rank."""
        if self._holds_weights:
            put_weights(self._model, self.best_weights())
        if self._ranks.world > 1:  # Even a sharded model has buffers that each rank keeps whole.
            tensors = weights_of(self._model).values()
            self._ranks.copy_from_lead(t for t in tensors if not hasattr(t, "device_mesh"))

    def best_weights(self) -> dict[str, Any]:
        """The best weights as this rank holds them: from memory, or after a resume from disk."""
        if self._keeper.best is not None:
            weights: dict[str, Any] = self._keeper.best.state()
            return weights
        save = self._stored_best()
        assert save is not None
        return statefile.read_weights(save.files())

    def recall_best(self) -> Best | None:
        """The check whose weights an earlier process left on disk."""

        def read() -> Best | None:
            save = self._stored_best()
            return Best(**saves.header(save.files()[0])["about"]) if save else None

        return self._ranks.from_lead(read)

    def gather_best(self, best: Best) -> None:
        """After `restore_best`, replace the shards of the best weights by one whole file."""
        if not self._sharded:
            return
        from torch.distributed.checkpoint import state_dict as dcp

        options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole = dcp.get_model_state_dict(self._model, options=options)
        self._keeper.flush()
        self._ranks.gather("the end of the block", None)  # No shard is still being written.
        if self._ranks.lead:
            self._keeper.keep("best", whole, asdict(best))

    def keep_state(self, progress: Mapping[str, Any]) -> None:
        """Copy everything that a resume needs, with the run's own `progress`."""
        self.discard_unfinished()
        parameters = list(self._model.parameters())
        state: dict[str, Any] = {
            "progress": progress,
            "random": random_state(parameters),
            "extras": extra_state(self._extras),
        }
        if self._holds_weights:
            state["model"] = weights_of(self._model)
            state["trainable"] = np.array([parameter.requires_grad for parameter in parameters])
            state["optimizers"] = [optimizer_state(each, parameters) for each in self._optimizers]
        self._keeper.keep("state", state, {}, self._ranks.world)

    def restore_state(self, *, at_loop: bool = False) -> Mapping[str, Any] | None:
        """Load the newest whole state, if there is one, and return the progress saved with it.

        Until the script is `at_loop` again, it may still add parameter groups itself.
        """
        if not at_loop:
            self._state, self._unfinished = self._ranks.from_lead(
                lambda: saves.resume_point(self._folder)
            )
        if self._state is None:
            return None
        files, rank = self._state.files(), self._ranks.rank
        if self._sharded and len(files) != self._ranks.world:
            raise TrackstopError(
                f"This run was sharded over {len(files)} ranks, and now has {self._ranks.world}. "
                "Resume it with as many as before, or start afresh under another resume key."
            )
        mine = statefile.read(files[rank % len(files)])
        common = mine if "model" in mine else statefile.read(files[0])
        progress: Mapping[str, Any] = mine["progress"]
        put_weights(self._model, common["model"])
        parameters, final = list(self._model.parameters()), at_loop or not progress["limits"]
        if final:
            for parameter, trainable in zip(parameters, common["trainable"], strict=True):
                parameter.requires_grad_(bool(trainable))
        for optimizer, saved in zip(self._optimizers, common["optimizers"], strict=True):
            if final or len(optimizer.param_groups) == len(saved["state"]["param_groups"]):
                load_optimizer(optimizer, saved, parameters)
        load_extras(self._extras, mine["extras"])
        if rank < len(files):
            set_random_state(mine["random"], parameters)
        return progress

    def discard_unfinished(self) -> None:
        """Delete the saves of the epoch that is repeated. Until now they were all there was."""
        while self._unfinished:
            save = self._unfinished.pop()
            if self._ranks.lead:
                save.remove()

    def flush(self) -> None:
        """Wait for this rank's writes."""
        self._keeper.flush()

    def close(self) -> None:
        """Free the buffers."""
        self._keeper.close()

    def _stored_best(self) -> saves.Save | None:
        if self._state is None and self._unfinished:
            return None
        return saves.newest(self._folder, "best", before=self._state)
