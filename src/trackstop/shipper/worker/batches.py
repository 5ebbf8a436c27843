"""Sending metrics, params and tags in batches, and setting aside those that the server refuses."""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import islice

from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from trackstop.shipper.worker.context import StartAgainError
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.shipper.worker.translate import Entity
from trackstop.store import failures, names

# MLflow's limits on one request: 1000 entities, of which 100 params and 100 tags, in 1 MB.
BATCH_SIZE = 1000
_BATCH_TEXTS = 100
_BATCH_BYTES = 700_000
# Up to so many refused points of a series are each tried; of more, three stand for all.
_FEW = 8


def first_batch(entities: Iterable[Entity]) -> list[Entity]:
    """As many of the first entities as fit into one request."""
    batch, size, texts = [], 0, 0
    for entity in islice(entities, BATCH_SIZE):
        if not isinstance(entity, Metric):
            texts += 1
            size += len(ascii(entity.value))
        size += len(entity.key) + 120
        if texts > _BATCH_TEXTS or size > _BATCH_BYTES:
            break
        batch.append(entity)
    return batch


def send(run: RemoteRun, entities: Sequence[Entity]) -> None:
    """Log a batch. If it is refused, find the entities at fault and set them aside."""
    if _try_to_log(run, entities) is not None:
        _bisect(run, entities)


def send_all(run: RemoteRun, entities: Sequence[Entity]) -> None:
    """Log any number of entities. Each batch that arrives counts as progress."""
    while batch := first_batch(entities):
        send(run, batch)
        entities = entities[len(batch) :]


def _try_to_log(run: RemoteRun, entities: Sequence[Entity]) -> str | None:
    """Log a batch, or return why the server, which takes other things, will not have it."""
    try:
        run.log(entities)
    except MlflowException as error:
        is_clash = failures.is_clash_of_keys(error)
        if is_clash and not run.receipt.ignores_case:
            run.receipt.ignores_case = True
            run.save_receipt()
            raise StartAgainError from None
        if not (is_clash or failures.is_refusal(error)):
            raise
        run.require_writable()
        return failures.brief(error, run.context.uri)
    return None


def _bisect(run: RemoteRun, refused: Sequence[Entity]) -> None:
    """Halve a refused batch: by series first, since a refusal usually concerns a whole one."""
    series = list(dict.fromkeys(map(_series, refused)))
    if len(series) > 1:
        half = set(series[: len(series) // 2])
        send(run, [entity for entity in refused if _series(entity) in half])
        send(run, [entity for entity in refused if _series(entity) not in half])
        return
    middle = len(refused) // 2
    if len(refused) == 1 or len(refused) > _FEW:
        samples = sorted({0, middle, len(refused) - 1})
        reasons = [_try_to_log(run, [refused[index]]) for index in samples]
        if all(reasons):
            _set_aside(run, refused, str(reasons[0]))
            return
    if middle:
        send(run, refused[:middle])
        send(run, refused[middle:])


def _series(entity: Entity) -> tuple[type, str, bool]:
    """What a server is likely to treat alike: one key's finite points, or its others."""
    return type(entity), entity.key, isinstance(entity, Metric) and math.isfinite(entity.value)


def _set_aside(run: RemoteRun, entities: Sequence[Entity], why: str) -> None:
    refused = run.context.folder.refused
    if not refused.exists():
        run.context.notify(
            f"MLflow refused {entities[0].key!r} ({why}). It is set aside, with any others, in "
            f"the run's artifact {names.NOTES}/{refused.name}; the rest is delivered."
        )
    refused.parent.mkdir(exist_ok=True)
    with refused.open("a") as file:
        for entity in entities:
            fields = {key: value for key, value in dict(entity).items() if value is not None}
            file.write(json.dumps({"kind": type(entity).__name__, **fields, "why": why}) + "\n")
