"""Making a run's folder anew from what MLflow has of it."""

import gzip
import shutil
import tempfile
import zlib
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run
from msgspec.structs import replace

from trackstop.checkpoints import saved_copy
from trackstop.checkpoints.download import download_checkpoint
from trackstop.checkpoints.files import Checkpoint, newest
from trackstop.checkpoints.integrity import DamagedFileError
from trackstop.checkpoints.saved_copy import SavedCopy
from trackstop.checkpoints.which import place_of
from trackstop.journal import records
from trackstop.journal.encoding import to_line
from trackstop.journal.file import read_records
from trackstop.journal.folder import FETCHED_JOURNAL
from trackstop.journal.history import History, Position
from trackstop.journal.receipt import Outcome, Receipt
from trackstop.shipper.worker.finding import changes_from
from trackstop.store import names
from trackstop.store.holders import Claim


def download_copy(
    client: MlflowClient, run_id: str, place: str, copy: SavedCopy, folder: Path
) -> None:
    """Download the checkpoints and the journal of a saved copy.

    Raises:
        DamagedFileError: One of its files is missing, or fails its checksum.
    """
    for saved in copy.checkpoints:
        checkpoint = Checkpoint.at(folder, saved.kind, saved.serial)
        is_whole = download_checkpoint(client, run_id, saved.place, checkpoint)
        if not is_whole or checkpoint.checksums() != saved.checksums:
            raise DamagedFileError(f"runs:/{run_id}/{saved.place}", "it is not what was uploaded")
    path = f"{place}/{saved_copy.JOURNAL}"
    with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
        packed = client.download_artifacts(run_id, path, draft)
        try:
            with gzip.open(packed) as source, (folder / FETCHED_JOURNAL).open("wb") as journal:
                shutil.copyfileobj(source, journal)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise DamagedFileError(f"runs:/{run_id}/{path}") from None
    _cut_before_ending(folder / FETCHED_JOURNAL)
    _withdraw_files(folder / FETCHED_JOURNAL)


def write_first_record(
    run: Run, start: records.Start, address: records.Address, folder: Path
) -> None:
    """Begin a journal for a run of which no copy was saved. Its params keep their first values."""
    changed = changes_from(run, start)
    first = {
        key: old for key, (old, _) in changed.items() if old is not None and key in start.params
    }
    token = run.data.tags.get(names.TOKEN, start.token)
    record = replace(start, token=token, params=start.params | first, continues=address)
    (folder / FETCHED_JOURNAL).write_bytes(to_line(record))


def receipt_of_finished(
    run: Run, claim: Claim, history: History, address: records.Address, folder: Path
) -> Receipt:
    """The receipt that a finished run has left on its own machine, with its best in `folder`."""
    tags, weights = run.data.tags, newest(folder, "best")
    version = int(tags[names.MODEL_VERSION]) if names.MODEL_VERSION in tags else None
    model = records.ModelToRegister(tags[names.MODEL_NAME], tags[names.FORMAT]) if version else None
    message = "The run was finished on another machine."
    end = records.End(tags[names.STOP_REASON], message, weights.best() if weights else None, model)
    checkpoint = f"runs:/{address.run_id}/{place_of('best')}/best.safetensors" if weights else None
    return Receipt(
        address=address,
        last_artifact=history.last_artifact,
        position=Position(claim.attempt, claim.records),
        outcome=Outcome(version, checkpoint, tags.get(names.NOT_REGISTERED)),
        ended=end.token,
        history=replace(history, end=end, files={}, count=claim.records),
    )


def _cut_before_ending(journal: Path) -> None:
    """A final ending that its holder could not deliver lacks its files, and is made again."""
    size, ending = 0, None
    for record, after in read_records(journal):
        if isinstance(record, records.End) and record.reason not in names.CUT_SHORT:
            ending = size
        elif isinstance(record, records.Resume):
            ending = None
        size = after
    with journal.open("rb+") as file:
        file.truncate(size if ending is None else ending)


def _withdraw_files(journal: Path) -> None:
    """Have the files announced anew, as they have been downloaded.

    A copy uses an earlier upload of the same weights, and two writes of those differ in their
    bytes: safetensors puts the metadata in any order.
    """
    announced = History.of(journal).files
    with journal.open("ab") as file:
        file.writelines(to_line(records.FileRemoved(path)) for path in announced)
