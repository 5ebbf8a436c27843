"""Calling the user's `evaluate` on versions, and making sense of what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trackstop.controllers.comparison import Mode, resolve_mode
from trackstop.errors import TrackstopError
from trackstop.registry.model_files import loaded
from trackstop.registry.versions import Version, Versions
from trackstop.store.queries import Basis

Evaluate = Callable[[Any], object]
_BARE = ""  # The key of scores that came without a name.
_EXPECTED = "Return one score for each example, or a mapping of those or of numbers by metric."


@dataclass(frozen=True)
class Evaluated:
    """What `evaluate` returned for a version: by metric, an array or a plain number."""

    version: Version
    values: Mapping[str, NDArray[np.float64]]

    def of(self, monitor: str) -> NDArray[np.float64]:
        """The scores of the monitor."""
        if (found := self.values.get(monitor, self.values.get(_BARE))) is None:
            raise TrackstopError(
                f"evaluate returned {sorted(self.values)} for version {self.version.number}, "
                f"without the monitor {monitor!r}. Add it, or pass monitor= and mode=."
            )
        return found

    def means(self, monitor: str) -> dict[str, float]:
        """The finite means by metric, the monitor's first."""
        others = {key: values for key, values in self.values.items() if key != _BARE}
        every = {monitor: self.of(monitor), **others}
        return {key: float(each.mean()) for key, each in every.items() if np.isfinite(each).all()}


class Evaluator:
    """Scores each version once, with one model in memory at a time."""

    def __init__(
        self, versions: Versions, evaluate: Evaluate, monitor: str | None, mode: Mode | None
    ) -> None:
        self._versions, self._evaluate = versions, evaluate
        self._monitor, self._mode = monitor, mode
        self._done: dict[int, Evaluated | Exception] = {}

    def attempt(self, version: Version) -> Evaluated | Exception:
        """The scores of `version`, or what loading or evaluating it raised."""
        if version.number not in self._done:
            try:
                with loaded(self._versions, version.number) as model:
                    self._done[version.number] = Evaluated(version, _read(self._evaluate(model)))
            except Exception as error:  # The user's code may raise anything.
                error.add_note(f"This happened in the evaluation of version {version.number}.")
                self._done[version.number] = error
        return self._done[version.number]

    def basis(self, contenders: Sequence[Evaluated]) -> Basis:
        """The metric that decides, and its direction; the first contender's, if there is doubt."""
        known = [each.version.score.basis for each in contenders if each.version.score]
        known = known or [each.score.basis for each in self._versions.all if each.score]
        returned = list(contenders[0].values)
        monitor = self._monitor
        if monitor is None and returned != [_BARE]:
            monitors = [basis.monitor for basis in known] or _likely_monitors(returned)
            monitor = next((each for each in monitors if each in returned), monitors[0])
        if monitor is not None:
            known = [basis for basis in known if basis.monitor == monitor]
        elif self._mode:
            # Scores that run the other way are not the stored monitor, and must not get its name.
            known = [basis for basis in known if basis.mode == self._mode]
        elif known and _look_like_hits(contenders, known[0]):
            raise TrackstopError(
                f"evaluate returned only 0 and 1, and mostly 1, but for the monitor {known[0]} "
                "lower is better. Pass mode='max' if 1 is a right answer, or mode='min' if it is "
                "a wrong one (on the command line, --mode)."
            )
        modes = {self._mode} if self._mode else {basis.mode for basis in known}
        if len(modes) == 1:
            return Basis(monitor or (known[0].monitor if known else "score"), modes.pop(), None)
        if monitor is not None and not modes:
            return Basis(monitor, resolve_mode(monitor, None), None)
        raise TrackstopError(
            "The versions do not tell whether a higher score from evaluate is better: pass "
            "mode='max' if it is, or mode='min' (on the command line, --mode)."
        )


def _look_like_hits(contenders: Sequence[Evaluated], basis: Basis) -> bool:
    """Whether right answers may have come in place of a loss, so that the worst model would win."""
    if basis.mode != "min" or "loss" not in basis.monitor.lower():
        return False
    scores = [each.of(basis.monitor) for each in contenders]
    return all(
        each.size > 1 and np.isin(each, (0, 1)).all() and each.mean() > 0.5 for each in scores
    )


def _likely_monitors(returned: Sequence[str]) -> list[str]:
    return list(returned) if len(returned) == 1 else ["val_loss"]


def _read(returned: object) -> dict[str, NDArray[np.float64]]:
    if not isinstance(returned, Mapping):
        return {_BARE: _as_scores(returned, "")}
    if not returned:
        raise TrackstopError(f"evaluate returned an empty mapping. {_EXPECTED}")
    return {str(key): _as_scores(value, f" as {key!r}") for key, value in returned.items()}


def _as_scores(value: Any, where: str) -> NDArray[np.float64]:
    problem = f"evaluate returned {value!r:.60}{where}, which is no score. {_EXPECTED}"
    if value is None or isinstance(value, str):
        raise TrackstopError(problem)
    if hasattr(value, "detach"):  # A tensor, on any device and of any type.
        value = value.detach().cpu().double().numpy()
    try:
        scores = np.array(value, dtype=np.float64)  # A copy: the function may reuse its buffer.
    except (TypeError, ValueError):
        raise TrackstopError(problem) from None
    if scores.size == 0 or scores.shape[1:] not in ((), (1,)):
        raise TrackstopError(f"evaluate returned the shape {scores.shape}{where}. {_EXPECTED}")
    return scores.reshape(-1) if scores.ndim else scores
