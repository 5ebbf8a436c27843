"""Best weights that MLflow holds only in the run's model, which loads from the very same files.

In the package's folder `FOLDER` they lie as among a run's artifacts, with the frozen folders beside
their file. The shipper reads this too, so it needs no torch.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from trackstop.checkpoints.files import find_frozen, frozen_file, inner_checksum, read_header

FOLDER = "model"
WHOLE_FILE = "model.safetensors"
_TRAINED_FILE = "trained.safetensors"  # Transformers would take the other name for all weights.


def link_into(package: Path, file: Path) -> list[Path]:
    """Make a checkpoint's file and its frozen ones part of `package`; return them, itself last."""
    frozen = sorted({name for name, _ in read_header(file).get("frozen", {}).values()})
    folder = package / FOLDER
    links = {frozen_file(folder, name): find_frozen(file.parent, name) for name in frozen}
    links[folder / (_TRAINED_FILE if frozen else WHOLE_FILE)] = file
    for target, source in links.items():
        target.parent.mkdir(exist_ok=True)
        with suppress(OSError):  # Not every disk has hard links.
            os.link(source, target)
        if not target.exists():
            shutil.copyfile(source, target)
    return list(links)


def place_in(package: Path, file: Path) -> str | None:
    """Where `package` has this file of a checkpoint, if it does."""
    checksum = inner_checksum(file)
    for place in (f"{FOLDER}/{name}" for name in (WHOLE_FILE, _TRAINED_FILE)):
        if checksum and (package / place).exists() and inner_checksum(package / place) == checksum:
            return place
    return None
