"""Which run a call of MLflow's belongs to, and the stand-ins that send it there.

MLflow's functions ask for the active run, and start one if there is none. While a block is open,
they get the tracked run instead. MLflow's own stack of active runs is left alone, so a run that
the script starts in the block takes the calls for as long as it is active.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trackstop.compat import mlflow as compat
from trackstop.run.mlflow_calls.clients import RoutingClient
from trackstop.run.mlflow_calls.target import LazyRun, Target
from trackstop.system.imports import when_imported

_lock = threading.RLock()
_targets: list[Target] = []  # Those of the open blocks, in the order of their opening.
_stand_ins = ExitStack()
_mlflows_active_run: Callable[[], Any] | None = None


def scripts_active_run() -> Any:
    """The MLflow run that the script itself has started, if any."""
    if _mlflows_active_run:
        return _mlflows_active_run()
    mlflow = sys.modules.get("mlflow")
    return mlflow.active_run() if mlflow else None


@contextmanager
def routed_to(target: Target) -> Iterator[None]:
    """Send MLflow's calls to `target` for the length of the block."""
    with _lock:
        _targets.append(target)
        if len(_targets) == 1:
            _stand_ins.enter_context(when_imported("mlflow", _install))
    try:
        yield
    finally:
        with _lock:
            _targets.remove(target)
            if not _targets:
                _stand_ins.close()
        target.close()


def _current() -> Target | None:
    """The innermost block of this thread. A helper thread has that of the only one that trains."""
    targets = [target for target in _targets if target.pid == os.getpid()]
    if len({target.thread for target in targets}) > 1:
        targets = [target for target in targets if target.thread == threading.get_ident()]
    if not targets:
        return None
    active = scripts_active_run()
    return targets[-1] if active is None or active is targets[-1].outer_run else None


def _find(placeholder_id: object) -> Target | None:
    return next((each for each in _targets if each.placeholder_id == placeholder_id), None)


def _install() -> None:
    global _mlflows_active_run
    if (fluent := compat.fluent_calls()) is None:
        return

    def active_run() -> Any:
        target = _current()
        if target and target.is_online and not target.seems_ended:
            return LazyRun(target)
        return fluent.active_run()

    def end_run(*args: object, **kwargs: object) -> None:
        if (target := _current()) and fluent.active_run() is None:
            target.seems_ended = True
        fluent.end_run(*args, **kwargs)

    def run_to_log_to(caller: str) -> Any:
        if (target := _current()) is None:
            return fluent.run_to_log_to()
        target.seems_ended = False
        if caller in RoutingClient.CALLERS:
            return target.placeholder()
        return target.known_run() if caller == "get_artifact_uri" else target.stored_run()

    def client(*args: object, **kwargs: object) -> Any:
        if args or kwargs or not _targets:
            return fluent.client(*args, **kwargs)
        return RoutingClient(_find, fluent.client)

    def before_logging_a_model() -> None:
        if (target := _current()) and target.is_online:
            target.seems_ended = False
            target.stored_run()

    _mlflows_active_run = fluent.active_run
    _stand_ins.callback(_forget)
    stand_ins = compat.FluentCalls(active_run, run_to_log_to, client, end_run)
    _stand_ins.enter_context(compat.replaced_fluent_calls(stand_ins, before_logging_a_model))


def _forget() -> None:
    global _mlflows_active_run
    _mlflows_active_run = None
