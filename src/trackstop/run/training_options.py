"""The options of `track` that concern training, validated and in one form each."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trackstop.checkpoints import statefile
from trackstop.checkpoints.extras import Extra, extra_state
from trackstop.checkpoints.keep import Keep
from trackstop.checkpoints.resume_state import TrainedObjects
from trackstop.controllers.combined import Controllers, as_list
from trackstop.controllers.comparison import Mode, Ties, resolve_mode
from trackstop.controllers.decay import ExponentialDecay, LinearWarmup, PlateauDecay, Schedule
from trackstop.controllers.protocol import StopRule
from trackstop.controllers.stopping import EarlyStopping, leaves
from trackstop.errors import require
from trackstop.model.shards import require_unflattened
from trackstop.optim import schedulers
from trackstop.optim.averaging import Average, Averager, require_average
from trackstop.optim.optimizer_state import WholeOptimizer
from trackstop.optim.optimizers import is_optimizer, with_groups
from trackstop.optim.rates import Decay
from trackstop.optim.regularizers import Regularization, Regularizer
from trackstop.packaging.options import Register
from trackstop.run.params import flatten, secrets_in
from trackstop.run.settings import describe

_log = logging.getLogger("trackstop")
_DECAYS = (ExponentialDecay, PlateauDecay, LinearWarmup, Schedule)


class TrainingOptions:
    """What is trained, and by which rules. Building it validates them, and changes nothing.

    Attributes:
        objects: The model, the optimizers, and the objects of `state=`.
        averager: Keeps the average of the weights; None without `average=`.
        params: The user's params, and the settings of all of these.
        setting_params: Those of the settings that no param of the user's has the key of.
        secrets: The secrets among the user's params, which a command line may repeat.
        stop_params: Those of the stop rules alone.
        sibling_params: The params that siblings must share; None if no rule looks at siblings.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        *,
        params: object,
        monitor: str,
        mode: Mode | None,
        ties: Ties,
        ignore_first: int,
        stop: StopRule | Sequence[StopRule] | None,
        decay: Decay | Sequence[Decay] | None,
        regularize: Regularizer | Sequence[Regularizer] | None,
        average: Average | None,
        register: str | Register | None,
        keep: Keep | None,
        state: Extra | Sequence[Extra] | Mapping[str, Extra] | None,
    ) -> None:
        expected = "a torch.nn.Module; put several in a torch.nn.ModuleDict"
        require(isinstance(model, torch.nn.Module), "model", type(model), expected)
        self.model = model
        self.optimizers: list[Optimizer] = [with_groups(each) for each in as_list(optimizer)]
        for each in self.optimizers:
            require(is_optimizer(each), "optimizer", each, "a torch optimizer, or a list")
        decays: list[Decay] = as_list(decay)
        self.decay = [_as_controller(each) for each in decays]
        self._stepped_each_epoch_by_default = [
            made.scheduler
            for given, made in zip(decays, self.decay, strict=True)
            if made is not given and isinstance(made, Schedule) and made.every == "epoch"
        ]
        rules: list[StopRule] = as_list(stop)
        for rule in rules:
            require(not isinstance(rule, _DECAYS), "stop", rule, "this as decay=")
        plateaus = [each for each in self.decay if isinstance(each, PlateauDecay)]
        mode = resolve_mode(monitor, mode)
        self.controllers = Controllers(monitor, mode, rules, plateaus, ties, ignore_first)
        self._require_sound_decay()
        self._warn_of_idle_plateaus()
        regularizers: list[Regularizer] = as_list(regularize)
        self.regularization = Regularization(regularizers, model, self.optimizers)
        require_average(average)
        sparse = self.regularization.sparse_weights
        self.averager = Averager(average, model, self.optimizers, sparse) if average else None
        expected = "a model name or ts.Register(name)"
        require(isinstance(register, str | Register | None), "register", register, expected)
        self.register = Register(register) if isinstance(register, str) else register
        require(isinstance(keep, Keep | None), "keep", keep, "ts.Keep(top, last)")
        self.keep = keep or Keep()
        require_unflattened(model)
        whole = [WholeOptimizer(each) for each in as_list(optimizer)]
        self.objects = TrainedObjects(model, whole, _named_extras(state))
        users = flatten("params", params)
        self.params = self._with_settings(users, regularizers, average)
        self.setting_params = {key: value for key, value in self.params.items() if key not in users}
        self.secrets = secrets_in(params)
        self.stop_params = flatten("settings", describe("stop", rules))
        self.sibling_params = self._sibling_params()

    def require_resumable(self) -> None:
        """Refuse now what a resume would not get back."""
        for rule in leaves(self.controllers.rules):
            if not statefile.survives(state := rule.start()):
                raise ValueError(
                    f"The state of {type(rule).__name__}, {state!r:.80}, cannot be saved for a "
                    "resume. Use numbers, strings, None, and plain tuples, lists and dicts."
                )
        if lost := self.objects.count_unsaved_parameters():
            raise ValueError(
                f"The optimizer trains {lost} tensors that are not in the model, so a resume "
                "would lose them. Pass the modules that hold them in state=."
            )

    def require_fit_for_steps(self) -> None:
        """A scheduler's settings do not show whether they count steps or checks."""
        for scheduler in self._stepped_each_epoch_by_default:
            raise ValueError(
                f"run.steps has no epochs after which to step the {type(scheduler).__name__} in "
                "decay=. Pass ts.Schedule(scheduler, every='step'), or every='check'."
            )

    def warn_of_unsaved(self, unmanaged: Sequence[object]) -> None:
        """Name the user's own schedulers that a resume would not get back."""
        saved = [getattr(extra, "scheduler", extra) for extra in self.objects.extras.values()]
        for scheduler in unmanaged:
            if not any(scheduler is each for each in saved):
                _log.warning(
                    "trackstop: a resume would restart your %s from its first step. Pass it in "
                    "state=, or in decay= to have it stepped for you.",
                    type(scheduler).__name__,
                )

    def _with_settings(
        self, users: dict[str, str], regularizers: Sequence[object], average: Average | None
    ) -> dict[str, str]:
        controllers = self.controllers
        settings = {
            "monitor": controllers.monitor,
            "mode": controllers.mode,
            "ties": controllers.ties,
            "ignore_first": controllers.ignore_first,
            **describe("stop", controllers.rules),
            **describe("decay", self.decay),
            **describe("regularize", regularizers),
            **describe("average", as_list(average)),
            **describe("optimizer", self.optimizers),
        }
        params = dict(users)
        for key, value in flatten("settings", settings).items():
            clashes = key in users and users[key] != value
            params[f"trackstop.{key}" if clashes else key] = value
        return params

    def _sibling_params(self) -> list[str] | None:
        rules = [r for r in leaves(self.controllers.rules) if getattr(r, "needs_siblings", False)]
        same = sorted({name for rule in rules for name in getattr(rule, "same", ())})
        for name in same:
            require(name in self.params, "same", name, f"one of the params: {list(self.params)}")
        return same if rules else None

    def _require_sound_decay(self) -> None:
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
                self._require_sound_schedule(item)

    def _warn_of_idle_plateaus(self) -> None:
        controllers = self.controllers
        stoppers = [
            rule
            for rule in controllers.rules
            if isinstance(rule, EarlyStopping) and rule.monitor in (None, controllers.monitor)
        ]
        for plateau in controllers.plateaus:
            for stopper in stoppers:
                if stopper.patience <= plateau.patience:
                    _log.warning(
                        "trackstop: PlateauDecay(patience=%d) can never take effect, because "
                        "EarlyStopping(patience=%d) ends the run first. Give the decay the "
                        "smaller patience.",
                        plateau.patience,
                        stopper.patience,
                    )

    def _require_sound_schedule(self, schedule: Schedule) -> None:
        scheduler, name = schedule.scheduler, type(schedule.scheduler).__name__
        ours = schedulers.driven_by(scheduler, self.optimizers) is not None
        require(ours, "decay", name, "a scheduler of an optimizer that is given to ts.track")
        if isinstance(scheduler, ReduceLROnPlateau):
            mode = self.controllers.mode
            require(scheduler.mode == mode, f"{name} mode", scheduler.mode, f"the run's, {mode!r}")
            require(schedule.every == "check", "every", schedule.every, f"'check' for {name}")


def _named_extras(state: Extra | Sequence[Extra] | Mapping[str, Extra] | None) -> dict[str, Extra]:
    """The objects of `state=` by name or number. One whose state cannot be saved is refused."""
    if isinstance(state, Mapping):
        extras = {str(name): extra for name, extra in state.items()}
    else:
        listed: list[Extra] = as_list(state)
        extras = {str(number): extra for number, extra in enumerate(listed)}
    extras |= {name: WholeOptimizer(each) for name, each in extras.items() if is_optimizer(each)}
    statefile.pack({"state": extra_state(extras)}, {})
    return extras


def _as_controller(item: Decay) -> ExponentialDecay | PlateauDecay | LinearWarmup | Schedule:
    if isinstance(item, _DECAYS):
        return item
    scheduler = getattr(item, "scheduler", item)  # Accelerate wraps schedulers too.
    expected = "ExponentialDecay(), PlateauDecay(), LinearWarmup(steps) or a torch scheduler object"
    require(hasattr(scheduler, "optimizer"), "decay", item, expected)
    return schedulers.as_schedule(scheduler)
