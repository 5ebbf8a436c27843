"""`strict`: when leaving the block raises, although training itself went well."""

from trackstop.events import Result
from trackstop.run import ending
from trackstop.run.opening import OpenRun
from trackstop.run.store_options import StoreOptions
from trackstop.system.disks import why_it_will_not_last


def complaint(
    run: OpenRun, store: StoreOptions, result: Result, *, unregistered: bool
) -> str | None:
    """The message of the error to raise, if any.

    Args:
        run: The run.
        store: Its options.
        result: Its outcome.
        unregistered: Whether its model could not be packaged, or the registry refused it.
    """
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
