"""Lightning's private names."""

from typing import TYPE_CHECKING

from torch import nn

from trackstop.compat.fallback import warn_missing

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule, Trainer
    from lightning.pytorch.loggers import MLFlowLogger

FABRIC_CHILD = "_original_module"
"""The name of the user's module inside Fabric's wrapper."""

TRAINER_ATTRIBUTES = ("_trainer", "_fabric")
"""The attributes in which a LightningModule holds what trains it."""

BOOKKEEPING = (
    *TRAINER_ATTRIBUTES,
    "_current_fx_name",
    "_metric_attributes",
    "_param_requires_grad_state",
)
"""The attributes of a LightningModule that Lightning itself changes as it trains."""


def is_running_step_as_forward(module: nn.Module) -> bool:
    """Whether Lightning has put a whole step in the place of `forward`, as it does under DDP."""
    return getattr(vars(module).get("forward"), "__name__", None) == "wrapped_forward"


def logged_hyperparameters(owner: "LightningModule | LightningDataModule") -> dict[str, object]:
    """The saved hyperparameters; {} after ``save_hyperparameters(logger=False)``."""
    wanted = getattr(owner, "_log_hyperparams", None)
    if wanted is None:
        consequence = "saved hyperparameters become params only if you pass them in params="
        warn_missing("Lightning", "_log_hyperparams", consequence)
    if not wanted:
        return {}
    # LightningCLI adds this entry for its own use.
    return {key: value for key, value in owner.hparams_initial.items() if key != "_class_path"}


def metric_prefix(logger: "MLFlowLogger") -> str:
    """What the logger puts before the name of each metric."""
    prefix = getattr(logger, "_prefix", None)
    if prefix is None:
        warn_missing("Lightning", "MLFlowLogger._prefix", "its prefix= is ignored during training")
    return f"{prefix}{logger.LOGGER_JOIN_CHAR}" if prefix else ""


def metric_dispatcher(trainer: "Trainer") -> object | None:
    """The object whose `log_metrics` gets what `self.log` has logged, even with no logger."""
    dispatcher = getattr(trainer, "_logger_connector", None)
    if not hasattr(dispatcher, "log_metrics"):
        consequence = "with logger=False the module sees a logger, which is trackstop's"
        warn_missing("Lightning", "Trainer._logger_connector", consequence)
        return None
    return dispatcher


def logging_step(trainer: "Trainer") -> int:
    """The step that Lightning gives its loggers. With one optimizer it is about the global one."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def switch_run(logger: "MLFlowLogger", run_id: str) -> bool:
    """Make the logger write to another run from now on, and return whether that was possible."""
    for name in ("_run_id", "_initialized"):
        if not hasattr(logger, name):
            consequence = "after a resume the logger has a new run, beside the checkpoint's"
            warn_missing("Lightning", f"MLFlowLogger.{name}", consequence)
            return False
    logger._run_id = run_id
    logger._initialized = False  # It then looks up that run's experiment.
    return True
