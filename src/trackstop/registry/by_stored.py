"""Choosing a version by the scores that the runs stored."""

from dataclasses import replace

from trackstop.registry.choice import Choice, Contest, stored_scores
from trackstop.registry.versions import Version, best_first

_WHAT_TO_PASS = (
    "Pass evaluate= (--evaluate module:function) to score them on the same data, or name a "
    "version and force it."
)


def choose_best(contest: Contest) -> Choice:
    """The best version that may take the alias. The reason names a better one passed over."""
    holder = contest.holder
    others = [each for each in contest.versions.all if each.number != contest.alias.holder]
    ranked = best_first([each for each in others if not holder or each.is_comparable(holder)])
    choice = _best_of(contest, ranked)
    if ranked and (why := contest.why_not_allowed(top := ranked[0])):
        vetoed = contest.vetoes.against(top) and not contest.runs.why_ineligible(top)
        if vetoed and choice.verdict in ("unchanged", "no better") and _is_better(contest, top):
            choice = contest.held_back(top, why)
        else:
            choice = choice.adding([f"Passed over {top}: {why}."])
    if holder is None or choice.version:
        return choice
    # A CI job asks about the version that it has just made, so the newest decides the verdict.
    newer = [each for each in others if each.number > holder.number]
    unlike = next(
        contest.allowed(v for v in newer if v.score and not v.is_comparable(holder)), None
    )
    if unlike and unlike == next(contest.allowed(newer)):
        passed_over = [choice.reason] if choice.verdict != "unchanged" else []
        return _not_comparable(contest, unlike, holder).adding(passed_over)
    if unlike:
        choice = choice.adding([_difference(unlike, holder)])
    if newer and newer[0].score is None:
        choice = choice.adding([f"Passed over {newer[0]}: {contest.why_not_allowed(newer[0])}."])
    return choice


def judge(contest: Contest, challenger: Version) -> Choice:
    """Whether `challenger`, which is allowed to compete, takes the alias."""
    holder, goes = contest.holder, f"@{contest.alias.name} goes to {challenger}"
    number, scores = challenger.number, stored_scores(challenger, holder)
    if holder is None:
        return Choice("promoted", f"{goes}; it had no holder.", challenger, number, scores)
    new, old = challenger.score, holder.score
    if new is None or old is None or not new.is_comparable(old):
        return _not_comparable(contest, challenger, holder)
    if not _is_better(contest, challenger):
        gain = new.basis.order(old.value) - new.basis.order(new.value)
        too_little = f"gains {gain:.6g}, not more than min_gain {contest.min_gain:g}"
        reason = f"{contest.stays}: {challenger} {too_little if gain > 0 else 'is no better'}."
        return Choice("no better", reason, None, number, scores)
    gates = contest.gates
    for version in (holder, challenger):
        scores[version.number] |= gates.bounded_metrics(version)
    why = gates.broken_bound(scores[holder.number], scores[number])
    if why := why or gates.broken_signature(challenger, holder):
        return replace(contest.held_back(challenger, why), scores=scores)
    return Choice("promoted", f"{goes}, which beats {holder}.", challenger, number, scores)


def _best_of(contest: Contest, ranked: list[Version]) -> Choice:
    """The first of `ranked` that passes; or else the verdict on the first that may compete."""
    first: Choice | None = None
    for challenger in contest.allowed(ranked):
        choice = judge(contest, challenger)
        if choice.version:
            if rival := _incomparable_rival(contest, challenger, ranked):
                return _cannot_rank(contest, challenger, rival)
            held = [f"Version {first.challenger} scores better but is held back."] if first else []
            return choice.adding(held)
        first = first or choice
        if choice.verdict == "no better":
            break
    if first:
        return first
    which = ": no comparable version" if contest.holder else ", and no version"
    return Choice("unchanged", f"{contest.stays}{which} is eligible.")


def _is_better(contest: Contest, challenger: Version) -> bool:
    new, old = challenger.score, contest.holder and contest.holder.score
    return not new or not old or contest.beats_by_margin(new.value, old.value, new.basis.mode)


def _incomparable_rival(contest: Contest, best: Version, ranked: list[Version]) -> Version | None:
    """A version that could take the alias too, and that cannot be ranked against `best`.

    Beside a holder that happens only if its fingerprint is unknown and theirs differ.
    """
    rivals = (v for v in ranked if not v.is_comparable(best) and _is_better(contest, v))
    return next(contest.allowed(rivals), None)


def _cannot_rank(contest: Contest, one: Version, other: Version) -> Choice:
    reason = (
        f"{contest.stays}, as the versions cannot be ranked. {_difference(one, other)} Pass "
        "evaluate= (--evaluate module:function) to score them on the same data, or name a version."
    )
    return Choice("not comparable", reason, scores=stored_scores(one, other))


def _not_comparable(contest: Contest, challenger: Version, holder: Version) -> Choice:
    reason = f"{contest.stays}. {_difference(challenger, holder)} {_WHAT_TO_PASS}"
    scores = stored_scores(challenger, holder)
    return Choice("not comparable", reason, None, challenger.number, scores)


def _difference(one: Version, other: Version) -> str:
    start = f"Version {one.number} cannot be compared with version {other.number}"
    if one.score is None or other.score is None:
        return f"{start}, which has no score, as trackstop did not register it."
    if one.score.basis != other.score.basis:
        return f"{start}: it is scored by {one.score.basis}, and that by {other.score.basis}."
    return (
        f"{start}: they were validated on different data (fingerprints "
        f"{one.score.fingerprint!s:.8} and {other.score.fingerprint!s:.8}), and share no dataset "
        "label."
    )
