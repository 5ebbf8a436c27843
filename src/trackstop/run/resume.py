"""`Resume`: a resume key with its options."""

from collections.abc import Collection
from dataclasses import dataclass

from trackstop.errors import require, require_choice, require_text

_NEVER_IGNORED = ("monitor", "mode")


@dataclass(frozen=True)
class Resume:
    """For ``resume=``, in place of a plain key.

    Args:
        key: Names this training across restarts, within its experiment.
        extend: Train a run that has finished on to a higher limit of epochs or steps.
        ignore: Params that may differ when the run goes on. A name covers those nested under it.

    Example:
        >>> Resume("gpt-small", extend=True, ignore=["init_from"])
        Resume(key='gpt-small', extend=True, ignore=('init_from',))
    """

    key: str
    extend: bool = False
    ignore: Collection[str] = ()

    def __post_init__(self) -> None:
        require_text("resume", self.key)
        require_choice("extend", self.extend, (True, False))
        names = (self.ignore,) if isinstance(self.ignore, str) else self.ignore
        ok = isinstance(names, Collection) and all(isinstance(name, str) for name in names)
        require(ok, "ignore", self.ignore, "the names of params")
        for name in _NEVER_IGNORED:
            require(name not in names, "ignore", name, "another param: best values must compare")
        object.__setattr__(self, "extend", bool(self.extend))  # It may be NumPy's.
        object.__setattr__(self, "ignore", tuple(names))
