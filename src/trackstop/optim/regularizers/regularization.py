"""The regularizers of one run: checked against its model, then attached, measured and removed."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from trackstop.errors import require
from trackstop.model.observer import CallObserver
from trackstop.model.shards import is_flattened, reshard, total
from trackstop.optim.regularizers import selection
from trackstop.optim.regularizers.dropout import Dropout, DropoutHooks
from trackstop.optim.regularizers.eval_watch import EvalWatch, own_dropout
from trackstop.optim.regularizers.max_norm import MaxNorm
from trackstop.optim.regularizers.penalties import L1, Penalty
from trackstop.optim.regularizers.selection import Weight, refuse
from trackstop.optim.regularizers.steps import Group, Plan, StepHooks
from trackstop.optim.steps import StepObserver

logger = logging.getLogger("trackstop")


class Regularization:
    """Applies `items` to `model` between `attach` and `detach`.

    Construction raises ValueError for whatever cannot be applied correctly, and installs nothing.
    """

    def __init__(
        self, items: Sequence[object], model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> None:
        self._model = model
        self._optimizers = list(dict.fromkeys(optimizers))
        self._plan = Plan()
        self._dropouts: list[DropoutHooks] = []
        self._measured: list[Weight] = []
        for item in items:
            if isinstance(item, Penalty | MaxNorm):
                self._add_to_plan(item)
            elif isinstance(item, Dropout):
                self._add_dropout(item)
            else:
                expected = "L1(...), L2(...), ElasticNet(...), MaxNorm(...), Dropout(...) or a list"
                require(False, "regularize", item, expected)
        self._steps: list[StepHooks] = []
        if self._measured:
            self._steps = [StepHooks(self._plan, each) for each in self._optimizers]
        if items and not self._measured:
            _reshard(model)
            self._measured = [w for w in selection.weights(model) if not (w.is_bias or w.is_norm)]
        watchable = self._dropouts[-1].places if self._dropouts else own_dropout(model)
        self._watch = EvalWatch(watchable[-1]) if watchable else None
        self._undo = ExitStack()
        self._unwatch = ExitStack()  # Apart, because the watch ends once it has warned.
        self._warned: set[str] = set()

    @property
    def sparse_weights(self) -> list[nn.Parameter]:
        """The weights in which a proximal L1 makes exact zeros."""
        return [weight for _, selected in self._plan.shrinks for weight in selected]

    def attach(
        self, observer: CallObserver | None = None, steps: StepObserver | None = None
    ) -> None:
        """Install the hooks. Without the run's observers, it makes its own."""
        self.detach()
        if steps is None:
            steps = StepObserver(self._optimizers)
            if self._steps or self._watch:
                steps.attach()
                self._undo.callback(steps.detach)
        for hooks in self._steps:
            hooks.attach(steps, self._undo)
        for dropout in self._dropouts:
            dropout.attach(self._undo)
        if self._watch:
            observer = observer or CallObserver(self._model)
            self._watch.attach(observer, steps, self._unwatch)
        self._warn_if_decayed_twice()

    def detach(self) -> None:
        """Remove every hook. It can be called at any time."""
        self._unwatch.close()
        self._undo.close()

    def set_epoch(self, epoch: int) -> None:
        """Move dropout schedules to `epoch`."""
        for dropout in self._dropouts:
            dropout.set_epoch(epoch)

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        """The figures of a check. With sharded weights, every rank must call it."""
        self._warn_if_validated_with_dropout()
        if not self._measured:
            return {}
        held = self._holders()
        penalty = sum(
            item.value([w for w in selected if w.requires_grad and id(w) in held]).item()
            * item.share(selected)
            for item, selected in (*self._plan.gradients, *self._plan.shrinks)
            if not any(map(is_lazy, selected))
        )
        weights = [w for w in selection.tensors(self._measured) if not is_lazy(w)]
        norm = math.sqrt(total(weights, lambda w: (w * w.conj()).real).item())
        zeros = total(weights, lambda w: w == 0).item()
        count = max(1, sum(weight.numel() for weight in weights))
        return {"penalty": float(penalty), "weight_norm": norm, "zero_share": zeros / count}

    def _holders(self) -> dict[int, list[tuple[Optimizer, Group]]]:
        """The optimizers and groups that hold each parameter, by its id."""
        holders: dict[int, list[tuple[Optimizer, Group]]] = {}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    holders.setdefault(id(parameter), []).append((optimizer, group))
        return holders

    def _add_to_plan(self, item: Penalty | MaxNorm) -> None:
        if not self._optimizers:
            raise ValueError(f"{item!r} acts at each step: pass the optimizer to track().")
        _reshard(self._model)
        chosen, holders = item.select(self._model), self._holders()
        held = [weight for weight in chosen if id(weight.tensor) in holders]
        for pattern in selection.names(item.include) or ["*"]:
            if not any(weight.matches(pattern) for weight in held):
                raise ValueError(
                    f"No optimizer holds a weight that {item!r} selects as {pattern!r}: pass the "
                    "optimizer that trains it, or change the selection."
                )
        selected = selection.tensors(chosen)
        if isinstance(item, MaxNorm):
            self._plan.limits.append((item, selected, item.layouts(chosen)))
        elif isinstance(item, L1) and item.proximal:
            self._plan.shrinks.append((item, selected))
        else:
            self._plan.gradients.append((item, selected))
        for weight in held:
            _require_sound(item, weight, holders[id(weight.tensor)])
        self._measured += chosen

    def _add_dropout(self, item: Dropout) -> None:
        self._dropouts.append(DropoutHooks(item, self._model))
        uses = Counter(place.target for each in self._dropouts for place in each.places)
        for place in self._dropouts[-1].places:
            if uses[place.target] > 1:
                raise refuse(item, place, "another Dropout already does")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def _warn_if_decayed_twice(self) -> None:
        holders = self._holders() if self._plan.gradients else {}
        squared = (w for item, each in self._plan.gradients if item.coefficients[1] for w in each)
        for optimizer, group in (pair for w in squared for pair in holders.get(id(w), ())):
            if group.get("weight_decay"):
                self._warn(
                    f"Weights are decayed twice: by an L2 penalty and by {type(optimizer).__name__}"
                    f"'s weight_decay={group['weight_decay']}. Pass weight_decay=0 to the "
                    "optimizer, or drop the penalty."
                )
                return

    def _warn_if_validated_with_dropout(self) -> None:
        if not (self._watch and self._watch.validated_in_training_mode()):
            return
        if not self._dropouts or any(dropout.p for dropout in self._dropouts):
            self._warn(
                "The model was validated with dropout still on, so the checked metrics are noisy "
                "and too poor. Call model.eval() before validating, and model.train() after."
            )
            self._unwatch.close()


def _reshard(model: nn.Module) -> None:
    if is_flattened(model):
        raise ValueError(
            "regularize= cannot tell weights from biases once FullyShardedDataParallel has "
            "flattened them: shard the model with torch.distributed.fsdp.fully_shard."
        )
    reshard(model)


def _require_sound(
    item: Penalty | MaxNorm, weight: Weight, holders: list[tuple[Optimizer, Group]]
) -> None:
    """Refuse a weight on which `item` would give a wrong result, or none."""
    searches = any(isinstance(optimizer, LBFGS) for optimizer, _ in holders)
    if isinstance(item, MaxNorm):
        if searches:
            raise refuse(item, weight, "LBFGS assumes that nothing else moves it", "use a penalty")
    elif isinstance(item, L1) and item.proximal:
        if weight.derived:
            why = "its layer computes the real weight from it"
        elif searches or any(group.get("lr") is None for _, group in holders):
            why = "its optimizer has no rate that sets the size of a step"
        elif weight.tensor.dtype.itemsize < 4:
            why = f"{weight.tensor.dtype} would round the proximal step away"
        else:
            return
        raise refuse(item, weight, why, "proximal=False")
    elif getattr(weight.layer, "sparse", False) is True and weight.tensor.requires_grad:
        raise refuse(item, weight, "its gradient is sparse", "sparse=False to the layer")
    elif len({optimizer for optimizer, _ in holders}) > 1:
        fix = "add its penalty(model) to the loss yourself"
        raise refuse(item, weight, "several optimizers would each add the penalty", fix)
