"""Which version should take an alias, and why. Nothing here changes the registry."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from trackstop.controllers.comparison import Mode, beats
from trackstop.errors import TrackstopError
from trackstop.registry.aliases import Alias
from trackstop.registry.gates import Gates, Vetoes
from trackstop.registry.moves import Scores
from trackstop.registry.runs import Runs
from trackstop.registry.versions import Version, Versions

Verdict = Literal[
    "promoted", "forced", "rolled back", "no better", "held back", "not comparable", "unchanged"
]


@dataclass(frozen=True)
class Choice:
    """A verdict and the sentences on why. `Promotion` describes the fields.

    Attributes:
        version: The version that is to take the alias; None if the alias stays.
    """

    verdict: Verdict
    reason: str
    version: Version | None = None
    challenger: int | None = None
    scores: Scores = field(default_factory=dict)
    interval: tuple[float, float] | None = None

    def adding(self, sentences: Iterable[str]) -> "Choice":
        """The same choice, with more to say."""
        return replace(self, reason=" ".join([self.reason, *sentences]))


@dataclass(frozen=True)
class Contest:
    """An alias at one moment, and the rules by which a version may take it."""

    alias: Alias
    versions: Versions
    runs: Runs
    gates: Gates
    min_gain: float

    @cached_property
    def holder(self) -> Version | None:
        """The version that holds the alias."""
        return None if self.alias.holder is None else self.versions.get(self.alias.holder)

    @cached_property
    def vetoes(self) -> Vetoes:
        """What people have decided against."""
        return Vetoes(self.alias)

    @property
    def stays(self) -> str:
        """The start of a sentence that leaves the alias alone."""
        name = self.alias.name
        return f"@{name} stays with {self.holder}" if self.holder else f"@{name} has no holder"

    def allowed(self, versions: Iterable[Version]) -> Iterator[Version]:
        """Those of `versions` that are eligible and that nobody has decided against."""
        return self.runs.eligible(each for each in versions if not self.vetoes.against(each))

    def why_not_allowed(self, version: Version) -> str | None:
        """Why `allowed` leaves out `version`, if it does."""
        return self.vetoes.against(version) or self.runs.why_ineligible(version)

    def beats_by_margin(self, new: float, old: float, mode: Mode) -> bool:
        """Whether `new` is better than `old` by more than `min_gain`."""
        # A gain of exactly the margin, as from 0.7 to 0.8 with 0.1, must not pass by rounding.
        return beats(new, old, mode, min_delta=self.min_gain * (1 + 1e-9))

    def held_back(self, version: Version, why: str) -> Choice:
        """The refusal of a version that `force` would promote."""
        fix = f"To promote it anyway, pass version={version.number} and force."
        reason = f"{self.stays}: {version} is held back, as {why}. {fix}"
        return Choice("held back", reason, challenger=version.number)


def settle_named(contest: Contest, challenger: Version, *, force: bool) -> Choice | None:
    """The outcome for a version that the user named, unless it depends on the scores."""
    name, number = contest.alias.name, challenger.number
    if number == contest.alias.holder:
        return Choice("unchanged", f"@{name} is already {challenger}.")
    if problem := contest.runs.why_ineligible(challenger):
        return Choice("unchanged", f"Version {number} is not eligible: {problem}.")
    if force:
        scores = stored_scores(challenger, contest.holder)
        return Choice(
            "forced", f"@{name} goes to {challenger}, by force.", challenger, number, scores
        )
    veto = contest.vetoes.against(challenger)
    return contest.held_back(challenger, veto) if veto else None


def choose_earlier(versions: Versions, alias: Alias, *, to: int | None) -> Choice:
    """The earlier holder `to`, or else the latest one that still exists."""
    if to is None:
        earlier = next(filter(None, map(versions.find, alias.earlier)), None)
    elif to == alias.holder:
        return Choice("unchanged", f"@{alias.name} is already {versions.get(to)}.")
    else:
        earlier = versions.get(to)
        if all(move.version != to for move in alias.timeline):
            raise TrackstopError(
                f"Version {to} has never held @{alias.name}: `trackstop history` lists those that "
                f"have. To give it the alias, promote with version={to} and force."
            )
    if earlier is None:
        return Choice("unchanged", f"No version that still exists held @{alias.name} earlier.")
    reason = f"@{alias.name} goes back to {earlier}, which held it before."
    scores = stored_scores(earlier, versions.find(alias.holder) if alias.holder else None)
    return Choice("rolled back", reason, earlier, earlier.number, scores)


def stored_scores(*versions: Version | None) -> Scores:
    """The stored best value of each version that has one."""
    return {v.number: {v.score.basis.monitor: v.score.value} for v in versions if v and v.score}
