"""Which params tell runs apart."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from trackstop.store.queries import finite

Params = Mapping[str, str | None]

# trackstop records these by itself, often beside the user's own param for the same thing.
_AUTOMATIC = ("optimizer", "stop", "decay", "regularize")


def differing_params(runs: Sequence[Mapping[str, str]]) -> list[str]:
    """The params that the runs do not all share, those that every run has first."""
    values: dict[str, list[str]] = defaultdict(list)
    for params in runs:
        for key, value in params.items():
            values[key].append(value)
    in_all = [key for key, seen in values.items() if len(seen) == len(runs)]
    in_some = values.keys() - in_all
    differing = [key for key in in_all if len(set(values[key])) > 1]
    return sorted(differing) + sorted(in_some)


def without_twins(keys: Sequence[str], runs: Sequence[Params]) -> list[str]:
    """`keys` without those that only repeat another, as `optimizer.lr` repeats `lr`.

    >>> runs = [{"lr": "1e-3", "optimizer.lr": "0.001"}, {"lr": "0.1", "optimizer.lr": "0.1"}]
    >>> without_twins(["lr", "optimizer.lr"], runs)
    ['lr']
    """
    alike: dict[tuple[str | None, ...], list[str]] = defaultdict(list)
    for key in sorted(keys, key=lambda key: (_is_automatic(key), len(key))):
        same_values = alike[_column(key, runs)]
        if not any(_may_repeat(key, other) for other in same_values):
            same_values.append(key)
    kept = {key for same_values in alike.values() for key in same_values}
    return [key for key in keys if key in kept]


def copies_of(originals: Collection[str], runs: Sequence[Params]) -> set[str]:
    """The params that have the name and the values of one of `originals`, as `data.seed` may."""
    keys = {key for params in runs for key in params}
    return {
        key
        for key in keys
        for original in originals
        if _last_part(key) == _last_part(original) and _column(key, runs) == _column(original, runs)
    }


def _may_repeat(key: str, other: str) -> bool:
    """Two settings of the user's may have equal values by chance, so their names must agree."""
    is_ours_and_theirs = _is_automatic(key) and not _is_automatic(other)
    return is_ours_and_theirs or key.endswith(f".{other}")


def _is_automatic(key: str) -> bool:
    return "." in key and key.partition(".")[0].rstrip("0123456789") in _AUTOMATIC


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


def _column(key: str, runs: Sequence[Params]) -> tuple[str | None, ...]:
    """The values of `key`, with numbers in one notation and at a float32's precision."""
    texts = (params.get(key) for params in runs)
    return tuple(t if (n := finite(t)) is None else f"{n:.6g}" for t in texts)
