"""`Keep`: which weights of a run are stored."""

from dataclasses import dataclass

from trackstop.errors import require_choice, require_int


@dataclass(frozen=True)
class Keep:
    """Which weights a run stores in MLflow. `load_weights` picks among them with ``which=``.

    Args:
        top: How many of the best checks keep their weights. The first is restored and registered.
        last: Also keep the weights that training ended with. A run with no check always does.

    Example:
        >>> Keep(top=3, last=True)
        Keep(top=3, last=True)
    """

    top: int = 1
    last: bool = False

    def __post_init__(self) -> None:
        require_int("top", self.top, 1)
        require_choice("last", self.last, (True, False))
        object.__setattr__(self, "top", int(self.top))  # They may be NumPy's.
        object.__setattr__(self, "last", bool(self.last))
