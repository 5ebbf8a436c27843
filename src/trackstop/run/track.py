"""`track`: the options of a run."""

import os
from collections.abc import Mapping, Sequence

import torch

from trackstop.checkpoints.extras import Extra
from trackstop.checkpoints.keep import Keep
from trackstop.controllers.comparison import Mode, Ties
from trackstop.controllers.protocol import StopRule
from trackstop.optim.averaging import Average
from trackstop.optim.rates import Decay
from trackstop.optim.regularizers import Regularizer
from trackstop.packaging.options import Register
from trackstop.run.listeners import Listener, Listeners
from trackstop.run.resume import Resume
from trackstop.run.run import Run
from trackstop.run.store_options import USUAL_UPLOAD_SECONDS, StoreOptions
from trackstop.run.training_options import TrainingOptions


def track(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    experiment: str | None = None,
    name: str | None = None,
    tags: Mapping[str, object] | None = None,
    params: object = None,
    monitor: str = "val_loss",
    mode: Mode | None = None,
    ties: Ties = "miss",
    ignore_first: int = 0,
    stop: StopRule | Sequence[StopRule] | None = None,
    decay: Decay | Sequence[Decay] | None = None,
    regularize: Regularizer | Sequence[Regularizer] | None = None,
    average: Average | None = None,
    register: str | Register | None = None,
    keep: Keep | None = None,
    resume: str | Resume | None = None,
    upload_every: float | None = USUAL_UPLOAD_SECONDS,
    state: Extra | Sequence[Extra] | Mapping[str, Extra] | None = None,
    dataset: str | None = None,
    nested: bool = False,
    run_id: str | None = None,
    tracking_uri: str | os.PathLike[str] | None = None,
    offline: bool = False,
    directory: str | os.PathLike[str] | None = None,
    timeout: float = 15,
    strict: bool | None = None,
    system_metrics: bool | None = None,
    listeners: Listener | Sequence[Listener] = (),
    progress: bool | None = None,
    distributed: bool = True,
) -> Run:
    """Wrap a training loop: use the result in a `with` statement.

    Args:
        model: The module whose best weights are kept, restored and registered.
        optimizer: Its optimizer, or a list of them.
        experiment: The MLflow experiment, created if need be. An active run of another is not used.
        name: The run's name.
        tags: The run's tags.
        params: A nested mapping, dataclass or argparse namespace. Secrets are masked.
        monitor: The metric of `check` that defines best.
        mode: "min" or "max"; it may be left out for a name that ends in "loss".
        ties: With "improve", an equal value is a new best and resets patience.
        ignore_first: How many checks at the start are logged, but cannot
            be best or count for a rule.
        stop: A stop rule, or a list of which any ends the run.
        decay: A rate controller or torch scheduler, or a list. trackstop steps them.
        regularize: A regularizer, or a list.
        average: An `Average` of the weights, to validate in `Run.averaged` and to keep.
        register: A model name or `Register`. Without it the best weights are still uploaded.
        keep: Which weights are stored beside the best: those of further checks, and the last.
        resume: A key that names this training across restarts and machines, or `Resume`.
        upload_every: Seconds between uploads of the best weights and the resume state while the
            run trains; None for none. Unless given, there are none to the folder's own disk.
        state: More to save for a resume: objects with `state_dict`, or random generators; one, a
            list, or a mapping by name.
        dataset: A label for the validation data. Different labels are never ranked together.
        nested: Make a child of the active MLflow run, instead of logging to it.
        run_id: An MLflow run to treat as the active one.
        tracking_uri: The MLflow store, instead of the configured or default one.
        offline: Only write the journal, for `trackstop sync` to deliver later.
        directory: Where local files live, instead of mlruns/trackstop.
        timeout: Seconds without delivery progress after which exit stops waiting.
        strict: Leaving the block raises if the model could not be registered, or if the run is not
            delivered and its disk will not last. With True, on any disk; with False, never.
        system_metrics: Record the load of CPU, memory and GPUs. None follows MLflow's own switch.
        listeners: Callables that receive each event. One that returns a `Stopped` ends the run.
        progress: False silences the display and the summary, but not warnings.
        distributed: False tracks this process alone, although torch.distributed is in use.

    Returns:
        The run. Nothing happens until it is entered.

    Raises:
        ValueError: An option is wrong. Nothing has been started or written.

    Example:
        >>> import tempfile, torch, trackstop as ts
        >>> model = torch.nn.Linear(4, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     local = {"offline": True, "directory": folder, "progress": False}
        ...     with ts.track(model, stop=ts.EarlyStopping(2), **local) as run:
        ...         for epoch in run.epochs(100):
        ...             decision = run.check(val_loss=abs(epoch - 3))
        >>> run.result.reason, run.result.best_epoch
        ('patience', 3)
    """
    all_listeners = Listeners(listeners, progress)
    store = StoreOptions(
        experiment=experiment,
        name=name,
        tags=tags,
        dataset=dataset,
        resume=resume,
        upload_every=upload_every,
        run_id=run_id,
        nested=nested,
        tracking_uri=tracking_uri,
        offline=offline,
        directory=directory,
        timeout=timeout,
        strict=strict,
        system_metrics=system_metrics,
    )
    training = TrainingOptions(
        model,
        optimizer,
        params=params,
        monitor=monitor,
        mode=mode,
        ties=ties,
        ignore_first=ignore_first,
        stop=stop,
        decay=decay,
        regularize=regularize,
        average=average,
        register=register,
        keep=keep,
        state=state,
    )
    if resume is not None:
        training.require_resumable()
    return Run(training, store, all_listeners, distributed)
