"""`strict`: when leaving the block raises, although training itself went well."""

from trackstop.events import Result
from trackstop.run.store_options import StoreOptions


def complaint(store: StoreOptions, result: Result, *, unregistered: bool) -> str | None:
    """The message of the error to raise, if any.

    Args:
        store: The run's options.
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
    if store.strict and not result.synced:
        return (
            "MLflow does not have all of this run, and strict=True. Its files are on this "
            "machine: deliver them with `trackstop sync` before the disk goes."
        )
    return None
