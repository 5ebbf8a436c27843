"""The options of `track` that the framework callbacks take."""

import os
from collections.abc import Mapping, Sequence
from typing import TypedDict

from trackstop.checkpoints.keep import Keep
from trackstop.controllers.comparison import Mode, Ties
from trackstop.controllers.protocol import StopRule
from trackstop.optim.averaging import Average
from trackstop.optim.rates import Decay
from trackstop.optim.regularizers import Regularizer
from trackstop.packaging.options import Register
from trackstop.run.listeners import Listener


class CallbackOptions(TypedDict, total=False):
    """The keyword options of `track`, except `state` and `resume`. A test keeps them in step."""

    experiment: str | None
    name: str | None
    tags: Mapping[str, object] | None
    params: object
    monitor: str
    mode: Mode | None
    ties: Ties
    ignore_first: int
    stop: StopRule | Sequence[StopRule] | None
    decay: Decay | Sequence[Decay] | None
    regularize: Regularizer | Sequence[Regularizer] | None
    average: Average | None
    register: str | Register | None
    keep: Keep | None
    upload_every: float | None
    dataset: str | None
    nested: bool
    run_id: str | None
    tracking_uri: str | os.PathLike[str] | None
    offline: bool
    directory: str | os.PathLike[str] | None
    timeout: float
    strict: bool | None
    system_metrics: bool | None
    listeners: Listener | Sequence[Listener]
    progress: bool | None
    distributed: bool
