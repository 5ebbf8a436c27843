"""`track`: the options of a run."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trackstop.controllers.comparison import Mode, Ties
from trackstop.controllers.protocol import StopRule
from trackstop.packaging.options import Register
from trackstop.run.listeners import Audience, Listener
from trackstop.run.run import Run
from trackstop.run.store_options import Destination
from trackstop.run.training_options import Setup


def track(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    experiment: str | None = None,
    name: str | None = None,
    tags: Mapping[str, Any] | None = None,
    params: object = None,
    monitor: str = "val_loss",
    mode: Mode | None = None,
    ties: Ties = "miss",
    ignore_first: int = 0,
    stop: StopRule | Sequence[StopRule] | None = None,
    decay: Any = None,
    regularize: Any = None,
    register: str | Register | None = None,
    resume: str | None = None,
    state: Any = None,
    dataset: str | None = None,
    nested: bool = False,
    run_id: str | None = None,
    tracking_uri: str | os.PathLike[str] | None = None,
    offline: bool = False,
    directory: str | os.PathLike[str] | None = None,
    timeout: float = 15,
    listeners: Listener | Sequence[Listener] = (),
    progress: bool | None = None,
    distributed: bool = True,
) -> Run:
    """Wrap a training loop: use the result in a `with` statement.

    Args:
        model: The module whose best weights are kept, restored and registered.
        optimizer: Its optimizer, or a list of them.
        experiment: The MLflow experiment, created if need be.
        name: The run's name.
        tags: The run's tags.
        params: A nested mapping, dataclass or argparse namespace. Secrets are masked.
        monitor: The metric of `check` that defines best.
        mode: "min" or "max"; it may be left out for a name that ends in "loss".
        ties: With "improve", an equal value is a new best and resets patience.
        ignore_first: So many checks are logged, but cannot be best or count for a rule.
        stop: A stop rule, or a list of which any ends the run.
        decay: A rate controller or torch scheduler, or a list. trackstop steps them.
        regularize: A regularizer, or a list.
        register: A model name or `Register`. Without it the best weights are still uploaded.
        resume: A key that names this training across restarts.
        state: More to save for a resume: objects with `state_dict`, or random generators; one, a
            list, or a mapping by name.
        dataset: A label for the validation data. Different labels are never ranked together.
        nested: Make a child of the active MLflow run, instead of logging to it.
        run_id: An MLflow run to treat as the active one.
        tracking_uri: The MLflow store, instead of the configured or default one.
        offline: Only write the journal, for `trackstop sync` to deliver later.
        directory: Where local files live, instead of mlruns/trackstop.
        timeout: Seconds without delivery progress after which exit stops waiting.
        listeners: Callables that receive each event. One that returns a `Stopped` ends the run.
        progress: False silences the display and the summary, but not warnings.
        distributed: False tracks this process alone, although torch.distributed is in use.

    Raises:
        ValueError: An option is wrong. Nothing has been started or written.
    """
    audience = Audience(listeners, progress)
    to = Destination(
        experiment=experiment,
        name=name,
        tags=tags,
        dataset=dataset,
        resume=resume,
        run_id=run_id,
        nested=nested,
        tracking_uri=tracking_uri,
        offline=offline,
        directory=directory,
        timeout=timeout,
    )
    setup = Setup(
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
        register=register,
        state=state,
    )
    if resume is not None:
        setup.require_resumable()
    return Run(setup, to, audience, distributed)
