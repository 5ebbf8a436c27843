"""A listener that reports a run's checks to an Optuna trial, and honours its pruner."""

import math
import sys
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from trackstop import events
from trackstop.errors import require
from trackstop.events import Result
from trackstop.integrations.extras import needs

with needs("optuna"):
    import optuna


@dataclass
class _Folds:
    """The runs that a trial has finished, and the first step that is free for the next."""

    run_ids: list[str | None] = field(default_factory=list)
    next_step: int = 0


# By trial, since each fold may have a listener of its own.
_folds: WeakKeyDictionary[optuna.Trial, _Folds] = WeakKeyDictionary()


class OptunaListener:
    """Report a run's checks to an Optuna trial, and end the run when its pruner says so.

    Pass one per trial in `listeners=`, of `track` or of a framework's callback.
    Each check reports the monitor, with the check's index as the step. If the pruner says so, the
    run ends as pruned. Leaving a pruned run raises `optuna.TrialPruned`, once it is delivered.

    A trial may have several runs, as for folds. The steps of each follow those that the epoch
    limit allowed the one before, so that trials are compared fold by fold.

    Args:
        trial: The objective's trial. It gets the user attributes `trackstop.run_id`,
            `trackstop.reason` and `trackstop.model_uri` of its latest run, and `trackstop.run_ids`.

    Raises:
        ValueError: `trial` is not a trial, or its study has several objectives.

    Example:
        >>> import optuna, trackstop as ts
        >>> def objective(trial):
        ...     model, optimizer = build(lr=trial.suggest_float("lr", 1e-4, 1e-1, log=True))
        ...     with ts.track(model, optimizer, listeners=OptunaListener(trial)) as run:
        ...         for epoch in run.epochs(50):
        ...             train_one_epoch(model, optimizer)
        ...             run.check(val_loss=evaluate(model))
        ...     return run.result.best_value
        >>> optuna.create_study().optimize(objective, n_trials=40)  # doctest: +SKIP
    """

    def __init__(self, trial: optuna.trial.BaseTrial) -> None:
        require(isinstance(trial, optuna.trial.BaseTrial), "trial", trial, "the objective's trial")
        self._trial = trial
        self._folds = (
            _folds.setdefault(trial, _Folds()) if isinstance(trial, optuna.Trial) else _Folds()
        )
        self._steps_taken_up = 0
        # A fixed or frozen trial, as used to train the winner again, has no study.
        self._directions = trial.study.directions if isinstance(trial, optuna.Trial) else []
        expected = "a trial of a study with one objective, since Optuna prunes no other"
        require(len(self._directions) < 2, "trial", trial, expected)

    def __call__(self, event: events.Event) -> events.Stopped | None:
        """Take one event of the run."""
        match event:
            case events.Started():
                self._require_direction(event)
                self._steps_taken_up = 0
            case events.EpochStarted():
                self._steps_taken_up = max(self._steps_taken_up, event.total or 0)
            case events.Checked():
                self._steps_taken_up = max(self._steps_taken_up, event.index + 1)
                self._trial.report(event.value, self._folds.next_step + event.index)
                # A finite value with no best yet is one that `ignore_first` skips.
                ignored = event.best_value is None and math.isfinite(event.value)
                if not ignored and self._trial.should_prune():
                    return events.Stopped("pruned", f"Optuna pruned trial {self._trial.number}.")
            case events.Finished():
                self._finish(event.result)
        return None

    def _require_direction(self, started: events.Started) -> None:
        """With opposite directions, the pruner would end the best trials."""
        wanted = "minimize" if started.mode == "min" else "maximize"
        for direction in (each.name.lower() for each in self._directions):
            expected = f"{wanted!r} to create_study, or monitor what the objective returns"
            require(direction == wanted, "direction", direction, expected)

    def _finish(self, result: Result) -> None:
        self._folds.next_step += self._steps_taken_up
        self._folds.run_ids.append(result.run_id)
        self._trial.set_user_attr("trackstop.run_ids", list(self._folds.run_ids))
        for name in ("run_id", "reason", "model_uri"):
            self._trial.set_user_attr(f"trackstop.{name}", getattr(result, name))
        if result.reason == "pruned" and not isinstance(sys.exception(), optuna.TrialPruned):
            raise optuna.TrialPruned(result.message)
