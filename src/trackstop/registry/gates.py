"""What holds a version back however well it scores. Only `force` gets past these."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

from trackstop.registry.aliases import Alias
from trackstop.registry.model_files import read_signature
from trackstop.registry.runs import Runs
from trackstop.registry.signatures import breaking_change
from trackstop.registry.versions import Version, Versions

_REFUSING_ALIASES = ("rejected", "archived")


@dataclass(frozen=True)
class Bounds:
    """By metric, how far a challenger's value may lie below or above the holder's."""

    may_fall: Mapping[str, float]
    may_rise: Mapping[str, float]

    @property
    def metrics(self) -> list[str]:
        """The metrics that have a bound."""
        return list({**self.may_fall, **self.may_rise})

    def breach(self, metric: str, old: float, new: float) -> str | None:
        """How the change from `old` to `new` goes too far, if it does."""
        rounding = 1e-9 * max(abs(old), abs(new))  # From 0.95 to 0.94 is a fall of 0.01.
        values = f"its {metric} is {new:.6g} against the holder's {old:.6g}"
        if metric in self.may_fall and old - new > self.may_fall[metric] + rounding:
            return f"{values}, and may fall by {self.may_fall[metric]:g}"
        if metric in self.may_rise and new - old > self.may_rise[metric] + rounding:
            return f"{values}, and may rise by {self.may_rise[metric]:g}"
        return None


class Vetoes:
    """What people have decided against, as the registry showed it when `alias` was read."""

    def __init__(self, alias: Alias) -> None:
        self._alias = alias
        self._by_number: dict[int | None, str] = {}
        for each in Alias.all_of(alias.stored):
            self._by_number |= dict.fromkeys(
                each.rolled_back, f"it was rolled back from @{each.name}"
            )
            if each.name.lower() in _REFUSING_ALIASES:
                self._by_number[each.holder] = f"it has the alias @{each.name}"

    def against(self, version: Version) -> str | None:
        """The review, rollback or move by hand that stands against `version`, if any."""
        if veto := version.refusal or self._by_number.get(version.number):
            return veto
        if move := self._alias.overruled(version):
            what = "rolled back" if move.action == "rollback" else "moved by hand"
            return f"it was registered before @{self._alias.name} was {what}"
        return None


class Gates:
    """The checks of a challenger against the holder, apart from the monitor."""

    def __init__(self, versions: Versions, runs: Runs, bounds: Bounds) -> None:
        self._runs, self._bounds = runs, bounds
        self._signature = cache(partial(read_signature, versions))

    def broken_signature(self, challenger: Version, holder: Version | None) -> str | None:
        """How `challenger` would break the holder's clients, if both have a signature."""
        old = self._signature(holder.number) if holder else None
        new = self._signature(challenger.number) if old else None
        change = breaking_change(old, new) if old and new else None
        return change and f"its signature would break the holder's clients ({change})"

    def bounded_metrics(self, version: Version) -> dict[str, float]:
        """The stored values of the metrics that have a bound."""
        stored = {key: self._runs.stored_metric(version, key) for key in self._bounds.metrics}
        return {key: value for key, value in stored.items() if value is not None}

    def broken_bound(self, old: Mapping[str, float], new: Mapping[str, float]) -> str | None:
        """The first bound that a challenger's `new` values break, or cannot be shown to keep."""
        for metric in self._bounds.metrics:
            if metric not in old or metric not in new:
                whose = "the holder" if metric in new else "it"
                return (
                    f"{whose} has no finite, comparable value of {metric!r} to check the bound "
                    "(give one of that name to run.check or run.summary, or from evaluate)"
                )
            if breach := self._bounds.breach(metric, old[metric], new[metric]):
                return breach
        return None
