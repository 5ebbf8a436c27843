"""The user's model, optimizers and extra state: saving them, and putting them back."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trackstop.controllers.referee import Best
from trackstop.errors import TrackstopError, require
from trackstop.journal import saves
from trackstop.pytorch import statefile
from trackstop.pytorch.keeper import Keeper
from trackstop.pytorch.randomness import random_state, set_random_state
from trackstop.pytorch.ranks import Ranks
from trackstop.pytorch.weights import is_sharded, like, put_weights, weights_of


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
        if shared and not all(ranks.gather(folder.is_dir())):
            raise TrackstopError(
                f"Not every rank can see {folder}. Resume and sharded models need a shared file "
                "system: pass directory= with a folder that all machines mount."
            )
        serial = ranks.from_lead(lambda: max((s.serial for s in saves.saves(folder)), default=0))
        self._keeper = Keeper(folder, serial=serial, part=ranks.rank, lockstep=shared)
        self._random: Mapping[str, Any] | None = None

    @property
    def unsaved(self) -> Exception | None:
        """After `flush`: why the best weights are not on disk, if they are not."""
        return self._keeper.error

    def keep_best(self, best: Best) -> None:
        """Copy the weights as they are now."""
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
        save = saves.newest(self._folder, "best")
        assert save is not None
        return statefile.read_weights(save.files())

    def recall_best(self) -> Best | None:
        """The check whose weights an earlier process left on disk."""

        def read() -> Best | None:
            save = saves.newest(self._folder, "best")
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
        self._ranks.gather(None)  # No rank is still writing the shards that are about to go.
        if self._ranks.lead:
            self._keeper.keep("best", whole, asdict(best))

    def keep_state(self, progress: Mapping[str, Any]) -> None:
        """Copy everything that a resume needs, with the run's own `progress`."""
        state: dict[str, Any] = {
            "progress": progress,
            "random": random_state(),
            "extras": extra_state(self._extras),
        }
        if self._holds_weights:
            state["model"] = weights_of(self._model)
            state["optimizers"] = [optimizer.state_dict() for optimizer in self._optimizers]
        self._keeper.keep("state", state, {}, self._ranks.world)

    def restore_state(self) -> Mapping[str, Any] | None:
        """Load the newest whole state, if there is one, and return the progress saved with it."""
        if (save := saves.newest(self._folder, "state")) is None:
            return None
        files, rank = save.files(), self._ranks.rank
        if self._sharded and len(files) != self._ranks.world:
            raise TrackstopError(
                f"This run was sharded over {len(files)} ranks, and now has {self._ranks.world}. "
                "Resume it with as many as before, or start afresh under another resume key."
            )
        mine = statefile.read(files[rank % len(files)])
        common = mine if "model" in mine else statefile.read(files[0])
        if mine["extras"].keys() != self._extras.keys():
            raise TrackstopError(
                f"state= had {list(mine['extras'])} when this run was saved, and now has "
                f"{list(self._extras)}. Pass the same objects, or use another resume key."
            )
        put_weights(self._model, common["model"])
        for optimizer, saved in zip(self._optimizers, common["optimizers"], strict=True):
            _load_optimizer(optimizer, saved)
        for name, extra in self._extras.items():
            _load_extra(extra, mine["extras"][name])
        self._random = mine["random"] if rank < len(files) else None
        self.restore_random_state()
        progress: Mapping[str, Any] = mine["progress"]
        return progress

    def restore_random_state(self) -> None:
        """Set the global generators as the loaded state had them, if one was loaded."""
        if self._random is not None:
            set_random_state(self._random)

    def flush(self) -> None:
        """Wait for this rank's writes."""
        self._keeper.flush()

    def close(self) -> None:
        """Free the buffers."""
        self._keeper.close()


def extra_state(extras: Mapping[str, Any]) -> dict[str, Any]:
    """The state of each object of `state=`."""
    state: dict[str, Any] = {}
    for name, extra in extras.items():
        if isinstance(extra, torch.Generator):
            state[name] = extra.get_state()
        elif isinstance(extra, np.random.Generator):
            state[name] = extra.bit_generator.state
        elif isinstance(extra, torch.nn.Module):
            state[name] = weights_of(extra)
        else:
            ok = hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")
            expected = "an object with state_dict() and load_state_dict(), or a random generator"
            require(ok, f"state[{name!r}]", extra, expected)
            state[name] = extra.state_dict()
    return state


def _load_extra(extra: Any, saved: Any) -> None:
    if isinstance(extra, torch.Generator):
        extra.set_state(saved)
    elif isinstance(extra, np.random.Generator):
        extra.bit_generator.state = saved
    elif isinstance(extra, torch.optim.Optimizer):
        _load_optimizer(extra, saved)
    elif isinstance(extra, torch.nn.Module):
        put_weights(extra, saved)
    else:
        extra.load_state_dict(saved)


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != [len(group["params"]) for group in optimizer.param_groups]:
        raise TrackstopError(
            f"The saved optimizer has parameter groups of sizes {sizes}, and this one differs. "
            "Give it every group before ts.track, frozen parameters included."
        )
    for index, slots in saved["state"].items():
        for name, value in slots.items():
            if isinstance(value, statefile.Shard):
                slots[name] = like(value, parameters[index], name)
    # Schedulers and captured graphs hold on to a tensor rate, which loading would replace.
    rates = [group["lr"] for group in optimizer.param_groups]
    optimizer.load_state_dict(saved)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(rate, torch.Tensor):
            group["lr"] = rate.copy_(group["lr"])
