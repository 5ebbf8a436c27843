"""How a resumed run's params differ from those that it had, and which of them may."""

import re
from collections.abc import Collection, Mapping

from trackstop.store.masking import MASK

Changes = dict[str, tuple[str | None, str | None]]
"""The old and the new value of each param that differs."""

# Settings that only decide when training ends, so a resume may change them.
_LIMIT = re.compile(
    r"^stop\b|^register\b|patience$"
    r"|^decay(\.\d+)?\.(t_max|total_steps|total_iters|milestones)$"
    r"|(^|\.)((n|num|max|total)_?)?(train_)?epochs?$|(^|\.)(max_steps|time_limit)$"
)
_STEP_LIMIT = re.compile(
    r"(^|\.)(((n|num|max|total)[_-]?){0,2}(train(ing)?[_-]?)?(steps|iters|iterations|updates)"
    r"|(n|num|max|total)_?(iter|iteration|step|update)|total_timesteps)$"
)
# Sections of a config whose steps are not those of training, as in `warmup.steps`.
_OTHER_STEPS = re.compile(
    r"(^|[._])(warmup|decay|sched|optimizer|eval|val|log|sav|accum|sampl|diffusion|model)\w*\."
)
# What masking has taken out of a stored value: a secret, or the start of a URI up to an @.
_GAP = re.compile(r"(\*\*\*|://)")
_GAP_CONTENTS = {MASK: r"""(?:'[^']*'|"[^"]*"|\S*?)""", "://": r"://(?:.*?@)??"}


def differing(old: Mapping[str, str], new: Mapping[str, str]) -> Changes:
    """Each key whose value differs, with the old and the new value.

    An earlier release may have masked more of a stored value than this one does, or less. So
    values count as equal if they differ only where one of them is masked.
    """
    pairs = {key: (old.get(key), new.get(key)) for key in {**old, **new}}
    return {key: pair for key, pair in pairs.items() if not _may_be_equal(*pair)}


def refused_changes(changed: Changes, ignore: Collection[str]) -> Changes:
    """The changes with which a run cannot go on: all but limits and the params to `ignore`."""

    def is_ignored(key: str) -> bool:
        return any(key == name or key.startswith(f"{name}.") for name in ignore)

    return {key: pair for key, pair in changed.items() if not (is_limit(key) or is_ignored(key))}


def is_limit(key: str) -> bool:
    """Whether a resume may change this param."""
    key = key.lower()
    return bool(_LIMIT.search(key) or (_STEP_LIMIT.search(key) and not _OTHER_STEPS.search(key)))


def _may_be_equal(old: str | None, new: str | None) -> bool:
    if old is None or new is None:
        return False
    return old in (new, MASK) or _fills_gaps(old, new) or (MASK in new and _fills_gaps(new, old))


def _fills_gaps(masked: str, text: str) -> bool:
    """Whether masking could have made `masked` of `text`."""
    first, *rest = _GAP.split(masked)
    parts = [re.escape(first)]
    parts += [
        _GAP_CONTENTS[gap] + re.escape(after)
        for gap, after in zip(rest[::2], rest[1::2], strict=True)
    ]
    parts[-1] += r"\Z"
    # The groups are atomic, so that a mismatch does not retry every earlier gap.
    return bool(re.match("".join(f"(?>{part})" for part in parts), text))
