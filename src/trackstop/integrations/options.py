"""The options of `track` that the framework callbacks take."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypedDict

from trackstop.controllers.comparison import Mode, Ties
from trackstop.controllers.protocol import StopRule
from trackstop.events import Event
from trackstop.optim.rates import Decay
from trackstop.optim.regularizers import L1, L2, Dropout, ElasticNet, MaxNorm
from trackstop.packaging.options import Register

_Regularizer: TypeAlias = L1 | L2 | ElasticNet | MaxNorm | Dropout
_Listener: TypeAlias = Callable[[Event], object]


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
    regularize: _Regularizer | Sequence[_Regularizer] | None
    register: str | Register | None
    dataset: str | None
    nested: bool
    run_id: str | None
    tracking_uri: str | os.PathLike[str] | None
    offline: bool
    directory: str | os.PathLike[str] | None
    timeout: float
    listeners: _Listener | Sequence[_Listener]
    progress: bool | None
    distributed: bool
