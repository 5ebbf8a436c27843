"""`strict`: when leaving the block raises, although training itself went well."""

from trackstop.events import Result
from trackstop.run import ending
from trackstop.run.best_model import could_not_be_packaged
from trackstop.run.opening import OpenRun
from trackstop.run.store_options import StoreOptions
from trackstop.run.stored_best import with_later_version
from trackstop.system.disks import why_it_will_not_last


def verdict(
    run: OpenRun, store: StoreOptions, result: Result, *, packaging_failed: bool, is_rerun: bool
) -> tuple[Result, str | None]:
    """The result as it stands, and the message of the error to raise, if any.

    Args:
        run: The run, which has ended.
        store: Its options.
        result: Its outcome.
        packaging_failed: Whether its model could not be packaged just now.
        is_rerun: Whether it had finished before, and the script asks for a version.
    """
    end = run.history.end
    assert end
    refused = result.synced and end.model is not None and result.version is None
    unregistered = packaging_failed or refused
    if is_rerun:  # It is not packaged again: without its witness, a refused model would pass.
        unregistered = refused or could_not_be_packaged(end)
        if unregistered and result.synced and not store.offline:
            result = with_later_version(result, run.uri)
            unregistered = result.version is None
    return result, _complaint(run, store, result, unregistered=unregistered)


def _complaint(
    run: OpenRun, store: StoreOptions, result: Result, *, unregistered: bool
) -> str | None:
    if store.strict is False or store.offline or store.timeout == 0 or result.reason == "pruned":
        return None
    if unregistered:
        return (
            f"{result.note} The model holds the best weights, and ts.register_model can register "
            "them without training again. To go on without this error, pass strict=False."
        )
    if result.synced:
        return None
    cannot_be_synced = run.shipper.is_superseded or run.folder.start() is None
    if store.strict or cannot_be_synced or why_it_will_not_last(run.folder.path):
        return f"{ending.pending(run)}\nTo go on without this error, pass strict=False."
    return None
