"""Telling the user's own code from installed libraries, and pinning the libraries."""

import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import metadata, util
from pathlib import Path


class OwnCode:
    """Sorts modules into the user's own, which are bundled, and libraries, which are required."""

    def __init__(self, requirements: Sequence[str]) -> None:
        self._declared = {_project(line) for line in requirements}
        self._known: dict[str, bool] = {}

    def includes(self, module: str | None) -> bool:
        """Whether `module` would be missing on a machine that installs the requirements."""
        top = top_level(module or "__main__")
        if top not in self._known:
            self._known[top] = _project(top) not in self._declared and _is_uninstalled(top)
        return self._known[top]


def top_level(module: str) -> str:
    """The package that a dotted module name starts with."""
    return module.partition(".")[0]


def pins(modules: Iterable[str], extra: Sequence[str]) -> list[str]:
    """Requirements for torch, NumPy and `modules`; `extra` ones replace those of their name."""
    versions = {name: sys.modules[name].__version__ for name in ("torch", "numpy")}
    tops = {top_level(module) for module in modules}
    for top in sorted(tops - versions.keys() - sys.stdlib_module_names):
        versions.update(_distributions(top))
    # A local label such as +cpu or +cu128 exists on no public index.
    lines = [f"{name}=={version.partition('+')[0]}" for name, version in versions.items()]
    by_project = {_project(line): line for line in [*lines, *extra]}
    return list(by_project.values())


@cache
def _distributions(top: str) -> dict[str, str]:
    try:
        return {top: metadata.version(top)}
    except metadata.PackageNotFoundError:  # Named otherwise, as sklearn is; the scan is slow.
        names = metadata.packages_distributions().get(top, [])
        return {name: metadata.version(name) for name in names}


def _project(requirement: str) -> str:
    """The normalised name of the project that `requirement` asks for."""
    name = re.split(r"[^\w.\-]", requirement)[0]
    return re.sub(r"[-_.]+", "-", name).lower()


def _is_uninstalled(top: str) -> bool:
    if top in ("__main__", "__mp_main__"):
        return True
    if top in ("torch", *sys.builtin_module_names):
        return False
    try:
        spec = util.find_spec(top)
    except ValueError:  # Made at run time, with no spec.
        return True
    if spec is None:
        return top in sys.modules
    place = next(iter(spec.submodule_search_locations or ()), spec.origin)
    if place == "frozen":
        return False
    return place is None or not _holds_libraries(Path(place).parent)


@cache
def _holds_libraries(folder: Path) -> bool:
    standard = Path(sysconfig.get_path("stdlib"))
    if folder in (standard, standard / "lib-dynload", standard.with_name("DLLs")):
        return True
    if folder.name in ("site-packages", "dist-packages"):
        return True
    return folder.is_dir() and any(name.endswith(".dist-info") for name in os.listdir(folder))
