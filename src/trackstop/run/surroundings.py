"""What a run takes in beside the calls of its own methods, for as long as its block is open."""

from contextlib import ExitStack
from functools import partial

from trackstop.journal.records import Address
from trackstop.run import provenance, system_metrics
from trackstop.run.artifacts.contents import write_text
from trackstop.run.logbook import Logbook
from trackstop.run.mlflow_calls.routing import routed_to, scripts_active_run
from trackstop.run.mlflow_calls.target import Target
from trackstop.run.opening import OpenRun
from trackstop.run.store_options import StoreOptions


def attach(
    run: OpenRun | None, store: StoreOptions, logbook: Logbook, hooks: ExitStack, *, has_block: bool
) -> None:
    """Record the packages, the machine's load and MLflow's own calls until `hooks` is closed.

    Args:
        run: On rank 0. The other ranks' calls are dropped, unless they have a run of their own.
        store: The run's options.
        logbook: Its logbook.
        hooks: Takes what undoes this.
        has_block: False for a framework's callback, beside which a logger may have its own run.
    """
    outer = scripts_active_run()
    # Then MLflow itself logs to the right run, and samples for it if its switch is on.
    joins_outer = run is not None and outer is not None and _joins(run, outer.info.run_id)
    outer_keeps_calls = outer is not None and (
        run is None or not has_block or (joins_outer and store.experiment is None)
    )
    if not outer_keeps_calls:
        is_online = run is not None and run.recorder is not None and not store.offline
        target = Target(logbook, run.uri if run else "", is_online, partial(_locate, run), outer)
        hooks.enter_context(routed_to(target))
    if run is None or run.recorder is None:
        return
    name = "packages-resumed.txt" if run.history.resumes or run.extend else "packages.txt"
    logbook.add_note(name, partial(write_text, provenance.installed_packages()))
    sample = store.system_metrics
    if sample is None:
        sample = system_metrics.mlflow_wants_them() and not joins_outer
    if sample:
        hooks.enter_context(system_metrics.sampling(run.recorder))


def _joins(run: OpenRun, run_id: str) -> bool:
    start = run.start
    return start.host_run == run_id and not (start.nested or start.host_is_taken)


def _locate(run: OpenRun | None) -> Address | None:
    assert run and run.recorder
    if address := run.shipper.address():
        run.recorder.points.flush()
        run.shipper.await_records()
    return address
