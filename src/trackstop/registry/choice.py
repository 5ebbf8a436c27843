"""Which version should take an alias, and why. Nothing here changes the registry."""

from dataclasses import dataclass

from trackstop.controllers.comparison import beats
from trackstop.registry.aliases import Alias
from trackstop.registry.versions import Version, Versions


@dataclass(frozen=True)
class Choice:
    """The version that is to take the alias, or None if the alias stays, and a sentence on why."""

    version: Version | None
    reason: str


def choose_earlier(versions: Versions, alias: Alias) -> Choice:
    """The latest earlier holder that still exists."""
    for number in alias.earlier:
        if earlier := versions.find(number):
            return Choice(earlier, f"@{alias.name} goes back to {earlier}, which held it before.")
    return Choice(None, f"No version that still exists held @{alias.name} earlier.")


def choose_named(
    versions: Versions, alias: Alias, *, number: int, min_gain: float, force: bool
) -> Choice:
    """The version `number`, if it is eligible and either beats the holder or is forced."""
    holder = _holder(versions, alias)
    challenger = versions.get(number)
    if number == alias.holder:
        return Choice(None, f"@{alias.name} is already {challenger}.")
    if problem := versions.why_ineligible(challenger):
        return Choice(None, f"Version {number} is not eligible: {problem}.")
    if force:
        return Choice(challenger, f"@{alias.name} goes to {challenger}, by force.")
    return _compare(challenger, holder, min_gain, alias.name)


def choose_best(versions: Versions, alias: Alias, *, min_gain: float) -> Choice:
    """The best eligible version, if it beats the holder. The reason names any passed over."""
    holder = _holder(versions, alias)
    others = [version for version in versions.ranked if version.number != alias.holder]
    comparable = [version for version in others if holder is None or version.basis == holder.basis]
    rolled_back = alias.rolled_back
    allowed = [version for version in comparable if version.number not in rolled_back]
    best = versions.first_eligible(allowed)
    if best is None and holder is None:
        choice = Choice(None, f"@{alias.name} has no holder, and no version is eligible.")
    elif best is None:
        reason = f"@{alias.name} stays with {holder}: no comparable version is eligible."
        choice = Choice(None, reason)
    elif other := versions.first_eligible(each for each in allowed if each.basis != best.basis):
        return Choice(None, _cannot_rank(alias.name, best, other))
    else:
        choice = _compare(best, holder, min_gain, alias.name)

    sentences = [choice.reason]
    if comparable and comparable[0] != best:
        top = comparable[0]
        why = "it was rolled back" if top.number in rolled_back else versions.why_ineligible(top)
        sentences.append(f"Passed over {top}: {why}.")
    if holder and choice.version is None and len(comparable) < len(others):
        incomparable = [version for version in others if version.basis != holder.basis]
        newest = max(incomparable, key=lambda version: version.number)
        sentences.append(_cannot_compare(newest, holder))
    return Choice(choice.version, " ".join(sentences))


def _holder(versions: Versions, alias: Alias) -> Version | None:
    return None if alias.holder is None else versions.get(alias.holder)


def _compare(challenger: Version, holder: Version | None, min_gain: float, alias: str) -> Choice:
    if holder is None:
        return Choice(challenger, f"@{alias} goes to {challenger}; it had no holder.")
    stays = f"@{alias} stays with {holder}"
    new, old = challenger.score, holder.score
    if new is None or old is None or new.basis != old.basis:
        return Choice(None, f"{stays}. {_cannot_compare(challenger, holder)}")
    # A gain of exactly the margin, as from 0.7 to 0.8 with 0.1, must not pass by a rounding error.
    if beats(new.value, old.value, new.basis.mode, min_delta=min_gain * (1 + 1e-9)):
        return Choice(challenger, f"@{alias} goes to {challenger}, which beats {holder}.")
    gain = new.basis.order(old.value) - new.basis.order(new.value)
    if gain > 0:
        too_little = f"gains {gain:.6g}, not more than min_gain {min_gain:g}"
        return Choice(None, f"{stays}: {challenger} {too_little}.")
    return Choice(None, f"{stays}: {challenger} is no better.")


def _cannot_rank(alias: str, one: Version, other: Version) -> str:
    return (
        f"@{alias} has no holder, and the versions cannot be ranked: version {one.number} is "
        f"scored by {one.basis}, version {other.number} by {other.basis}. "
        "Name the version to start with."
    )


def _cannot_compare(challenger: Version, holder: Version) -> str:
    held = f"by {holder.basis}" if holder.basis else "not at all, as trackstop did not register it"
    return (
        f"Version {challenger.number} cannot be compared: it is scored by {challenger.basis}, and "
        f"the holder {held}. To replace the holder anyway, name a version and force it."
    )
