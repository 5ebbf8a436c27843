"""The script's imports: acting on one as it happens, and passing their paths to a child."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


def environment_with_import_paths() -> dict[str, str]:
    """The environment in which a new Python imports what this one does."""
    import_paths = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return {**os.environ, "PYTHONPATH": import_paths}


@contextmanager
def when_imported(name: str, act: Callable[[], None]) -> Iterator[None]:
    """Call `act` now if the package `name` has been imported, or else if the block imports it."""
    if name in sys.modules:
        act()
        yield
        return
    finder = _Finder(name, act)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.is_wanted = False
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)


@dataclass(eq=False)
class _Finder:
    """Finds one package as Python would, and adds a step to its loader."""

    name: str
    act: Callable[[], None]
    is_wanted: bool = True

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.name else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if self.is_wanted:
                self.act()

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
