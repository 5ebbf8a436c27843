"""The options of `track` that concern training, validated and in one form each."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trackstop.checkpoints import statefile
from trackstop.checkpoints.extras import extra_state
from trackstop.controllers.combined import Controllers, as_list
from trackstop.controllers.comparison import Mode, Ties, resolve_mode
from trackstop.controllers.decay import ExponentialDecay, LinearWarmup, PlateauDecay, Schedule
from trackstop.controllers.stopping import EarlyStopping, leaves
from trackstop.errors import require
from trackstop.optim import schedulers
from trackstop.optim.optimizers import bare
from trackstop.optim.regularizers import Regularization
from trackstop.packaging.options import Register
from trackstop.run.params import flatten
from trackstop.run.settings import described

_log = logging.getLogger("trackstop")
_DECAYS = (ExponentialDecay, PlateauDecay, LinearWarmup, Schedule)


class Setup:
    """What is trained, and by which rules. Building it changes nothing."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Any,
        *,
        params: object,
        monitor: str,
        mode: Mode | None,
        ties: Ties,
        ignore_first: int,
        stop: Any,
        decay: Any,
        regularize: Any,
        register: str | Register | None,
        state: Any,
    ) -> None:
        expected = "a torch.nn.Module; put several in a torch.nn.ModuleDict"
        require(isinstance(model, torch.nn.Module), "model", type(model), expected)
        self.model = model
        self.optimizers = [bare(each) for each in as_list(optimizer)]
        for each in self.optimizers:
            require(isinstance(each, Optimizer), "optimizer", each, "a torch optimizer, or a list")
        self.decay = [_decay(each) for each in as_list(decay)]
        rules = as_list(stop)
        for rule in rules:
            require(not isinstance(rule, _DECAYS), "stop", rule, "this as decay=")
        plateaus = [each for each in self.decay if isinstance(each, PlateauDecay)]
        direction = resolve_mode(monitor, mode)
        self.controllers = Controllers(monitor, direction, rules, plateaus, ties, ignore_first)
        self._check_decay()
        regularizers = as_list(regularize)
        self.regularization = Regularization(regularizers, model, self.optimizers)
        expected = "a model name or ts.Register(name)"
        require(isinstance(register, str | Register | None), "register", register, expected)
        self.register = Register(register) if isinstance(register, str) else register
        named = state if isinstance(state, Mapping) else dict(enumerate(as_list(state)))
        self.extras = {str(name): extra for name, extra in named.items()}
        statefile.pack({"state": extra_state(self.extras)}, {})
        self.params = self._params(flatten("params", params), regularizers)
        self.stop_params = flatten("settings", described("stop", rules))
        self.same = self._sibling_params()

    def start_record(self) -> dict[str, Any]:
        """The fields of the start record that say what is trained."""
        return {
            "params": self.params,
            "monitor": self.controllers.monitor,
            "mode": self.controllers.mode,
            "has_rates": bool(self.optimizers),
            "siblings": self.same,
        }

    def require_resumable(self) -> None:
        """Refuse now what a resume would not get back."""
        for rule in leaves(self.controllers.rules):
            if not statefile.survives(state := rule.start()):
                raise ValueError(
                    f"The state of {type(rule).__name__}, {state!r:.80}, cannot be saved for a "
                    "resume. Use numbers, strings, None, and plain tuples, lists and dicts."
                )
        saved = {id(parameter) for parameter in self.model.parameters()}
        for extra in self.extras.values():
            if not hasattr(extra, "parameters"):
                saved |= {each.data_ptr() for each in _tensors_of(extra)}
            else:
                saved |= {id(parameter) for parameter in extra.parameters()}
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        trained = (p for group in groups for p in group["params"] if id(p) not in saved)
        if lost := [parameter for parameter in trained if parameter.data_ptr() not in saved]:
            raise ValueError(
                f"The optimizer trains {len(lost)} tensors that are not in the model, so a resume "
                "would lose them. Pass the modules that hold them in state=."
            )

    def warn_of_unsaved(self, strays: Sequence[object]) -> None:
        """Name the user's own schedulers that a resume would not get back."""
        saved = [getattr(extra, "scheduler", extra) for extra in self.extras.values()]
        for scheduler in strays:
            if not any(scheduler is each for each in saved):
                _log.warning(
                    "trackstop: a resume would restart your %s from its first step. Pass it in "
                    "state=, or in decay= to have it stepped for you.",
                    type(scheduler).__name__,
                )

    def _params(self, users: dict[str, str], regularizers: Sequence[object]) -> dict[str, str]:
        controllers = self.controllers
        settings = {
            "monitor": controllers.monitor,
            "mode": controllers.mode,
            "ties": controllers.ties,
            "ignore_first": controllers.ignore_first,
            **described("stop", controllers.rules),
            **described("decay", self.decay),
            **described("regularize", regularizers),
            **described("optimizer", self.optimizers),
        }
        params = dict(users)
        for key, value in flatten("settings", settings).items():
            params[key if users.get(key, value) == value else f"trackstop.{key}"] = value
        return params

    def _sibling_params(self) -> list[str] | None:
        """The params that siblings must share; None if no rule looks at siblings."""
        rules = [r for r in leaves(self.controllers.rules) if getattr(r, "needs_siblings", False)]
        same = sorted({name for rule in rules for name in getattr(rule, "same", ())})
        for name in same:
            require(name in self.params, "same", name, f"one of the params: {list(self.params)}")
        return same if rules else None

    def _check_decay(self) -> None:
        groups = sum(len(optimizer.param_groups) for optimizer in self.optimizers)
        if self.decay and not groups:
            raise ValueError("decay= needs the optimizer: call ts.track(model, optimizer, ...).")
        warmups = [each for each in self.decay if isinstance(each, LinearWarmup)]
        require(len(warmups) < 2, "decay", warmups, "one LinearWarmup")
        for item in self.decay:
            if isinstance(floor := getattr(item, "min_lr", 0), tuple | list):
                expected = f"one number, or one for each of the {groups} parameter groups"
                require(len(floor) == groups, "min_lr", floor, expected)
            if isinstance(item, Schedule):
                self._check_schedule(item)
        for plateau in self.controllers.plateaus:
            for rule in self.controllers.rules:
                same = isinstance(rule, EarlyStopping) and rule.monitor in (
                    None,
                    self.controllers.monitor,
                )
                if same and getattr(rule, "patience", 0) <= plateau.patience:
                    _log.warning(
                        "trackstop: PlateauDecay(patience=%d) can never take effect, because "
                        "EarlyStopping(patience=%d) ends the run first. Give the decay the "
                        "smaller patience.",
                        plateau.patience,
                        getattr(rule, "patience", 0),
                    )

    def _check_schedule(self, schedule: Schedule) -> None:
        scheduler, name = schedule.scheduler, type(schedule.scheduler).__name__
        ours = bare(scheduler.optimizer) in self.optimizers
        require(ours, "decay", name, "a scheduler of an optimizer that is given to ts.track")
        if isinstance(scheduler, ReduceLROnPlateau):
            mode = self.controllers.mode
            require(scheduler.mode == mode, f"{name} mode", scheduler.mode, f"the run's, {mode!r}")
            require(schedule.every == "check", "every", schedule.every, f"'check' for {name}")


def _tensors_of(extra: Any) -> list[torch.Tensor]:
    tensors: statefile.Tensors = {}
    statefile.pack(extra_state({"": extra}), tensors)
    return list(tensors.values())


def _decay(item: Any) -> Any:
    if isinstance(item, _DECAYS):
        return item
    scheduler = getattr(item, "scheduler", item)  # Accelerate wraps schedulers too.
    expected = "ExponentialDecay(), PlateauDecay(), LinearWarmup(steps) or a torch scheduler object"
    require(hasattr(scheduler, "optimizer"), "decay", item, expected)
    return schedulers.as_schedule(scheduler)
