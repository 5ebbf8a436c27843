"""Pickling a module with the user's code: the model, its steps from raw input, or both."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from trackstop.errors import TrackstopError
from trackstop.packaging.formats.code.pickler import save_model
from trackstop.packaging.formats.code.reachability import Reachability
from trackstop.packaging.formats.code.stand_ins import StandIns
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.options import Register
from trackstop.packaging.raw.serving import STEPS
from trackstop.packaging.requirements import OwnCode, top_level
from trackstop.packaging.runner import describe_error


def attach_steps(module: nn.Module, register: Register) -> None:
    """Make `preprocess` and `postprocess` a part of `module`, so that they share its pickle."""
    if register.has_steps:
        vars(module)[STEPS] = register.preprocess, register.postprocess


def reaches(module: nn.Module, other: nn.Module, register: Register) -> bool:
    """Whether a bundle of `module` would hold any part of `other`."""
    reachable = _search(module, register, StandIns(register, {}))
    return any(map(reachable.has_met, other.modules()))


def write_bundle(
    module: nn.Module,
    file: Path,
    register: Register,
    *,
    drops_unread: bool,
    copies: Mapping[int, object] | None = None,
) -> set[str]:
    """Write `module` for `torch.load`, and return the libraries that it needs.

    Args:
        module: What to store.
        file: Where.
        register: The user's options.
        drops_unread: Whether dicts of settings lose the data under keys that no code names.
        copies: What to store in place of the live model's parts, by their ids.

    Raises:
        FormatError: It cannot be pickled.
        TrackstopError: It would hold rows of data.
    """
    own_code, stand_ins = OwnCode(register.requirements), StandIns(register, copies or {})
    reachable = _search(module, register, stand_ins)
    _require_importable(reachable.imports, own_code, register)
    if summarised := reachable.summarised_arrays():
        name = summarised[0]
        raise TrackstopError(
            f"The model needs a bundle of its code, which would store all rows of {name!r}, "
            "although the code uses only a statistic of them. Compute that once, as in "
            f"self.register_buffer('mean', {name}.mean(0), persistent=False), "
            "and read the result."
        )
    try:
        libraries = save_model(
            module, file, reachable, own_code, stand_ins, drops_unread=drops_unread
        )
    except OSError:
        raise
    except Exception as error:  # Pickling runs the code of every object that it meets.
        raise FormatError(f"pickling it failed ({describe_error(error)})") from error
    return libraries | {name for name in reachable.imports if not own_code.includes(name)}


def copy_code_paths(register: Register, code_folder: Path) -> None:
    """Copy the Python files that the user has named."""
    for path in map(Path, register.code_paths):
        files = path.rglob("*.py") if path.is_dir() else [path]
        for file in files:
            target = code_folder / file.relative_to(path.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def _search(module: nn.Module, register: Register, stand_ins: StandIns) -> Reachability:
    entries = {STEPS, *(part for method in register.methods for part in method.split("."))}
    return Reachability(module, OwnCode(register.requirements), entries, stand_ins)


def _require_importable(imports: set[str], own_code: OwnCode, register: Register) -> None:
    """Refuse a model that imports one of the user's modules as it runs, unless that is copied."""
    copied = {Path(path).stem for path in register.code_paths}
    for name in sorted(imports):
        if name.startswith("."):
            missing = not register.code_paths
        else:
            missing = own_code.includes(name) and top_level(name) not in copied
        if missing:
            raise FormatError(
                f"it imports your module {name!r} as it runs; move the import to the top of the "
                "file, or name the module in Register(code_paths=[...])"
            )
