"""`promote` and `rollback`: their options, and what they return."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trackstop.controllers.comparison import Mode
from trackstop.errors import require, require_choice, require_int, require_number, require_text
from trackstop.registry import by_stored
from trackstop.registry.aliases import Alias, require_alias
from trackstop.registry.choice import Choice, Contest, Verdict, choose_earlier, settle_named
from trackstop.registry.evaluation import Evaluator
from trackstop.registry.gates import Bounds, Gates
from trackstop.registry.runs import Runs
from trackstop.registry.turn import move_alias
from trackstop.registry.versions import Versions
from trackstop.store import names
from trackstop.store.connection import connect
from trackstop.store.masking import mask_text
from trackstop.store.queries import plain_errors

_LONGEST_REASON = 500


@dataclass(frozen=True)
class Promotion:
    """The outcome of `promote` or `rollback`; for a dry run, what it would have been.

    Attributes:
        promoted: Whether the alias moved.
        version: The version that holds the alias now; None if none does.
        previous: The version that held it before; the same as `version` if it did not move.
        reason: Why, in sentences.
        verdict: "promoted", "forced" or "rolled back" if it moved. Otherwise "no better", "held
            back" (it needs `force`), "not comparable", or "unchanged" if nothing competed.
        challenger: The version that the verdict is about, if any.
        scores: By version, the value of each metric that was looked at; a mean, if evaluated.
        interval: The confidence interval of the challenger's gain; None without a test.

    Example:
        >>> outcome = Promotion(True, 3, 1, "@champion goes to version 3, which beats version 1.")
        >>> if outcome.promoted:
        ...     print(f"Deploy version {outcome.version}.")
        Deploy version 3.
    """

    promoted: bool
    version: int | None
    previous: int | None
    reason: str
    verdict: Verdict = "unchanged"
    challenger: int | None = None
    scores: dict[int, dict[str, float]] = field(default_factory=dict, hash=False)
    interval: tuple[float, float] | None = None


def promote(
    name: str,
    *,
    alias: str = "champion",
    version: int | None = None,
    min_gain: float = 0,
    evaluate: Callable[[Any], object] | None = None,
    confidence: float = 0.95,
    monitor: str | None = None,
    mode: Mode | None = None,
    may_fall: Mapping[str, float] | None = None,
    may_rise: Mapping[str, float] | None = None,
    reason: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    tracking_uri: str | os.PathLike[str] | None = None,
) -> Promotion:
    """Give `alias` to the best eligible version, if it beats the holder by more than `min_gain`.

    Stored scores are compared only if the runs share a monitor, a mode and a dataset label or,
    having no label, their validation data is not known to differ. Otherwise pass `evaluate`.

    A version is not eligible if its run failed or was interrupted, pruned or deleted. It needs
    `force` if its signature would break the holder's clients, if a reviewer has archived or
    rejected it, or if it was registered before a rollback or a move by hand. Concurrent calls
    take turns, across machines too.

    Args:
        name: The registered model.
        alias: The alias to move.
        version: Consider only this version. It has to be eligible and beat the holder too.
        min_gain: The margin, in the monitor's units.
        evaluate: Gets the holder and each challenger as a loaded pyfunc model. It returns one
            score for each example, in the monitor's direction; or a mapping of such arrays or
            plain numbers by metric, with the monitor among them. The challengers are the best
            stored of each group among the versions newer than the holder, ten at most.
        confidence: How sure the paired test must be that an evaluated gain exceeds `min_gain`.
        monitor: The evaluated metric that decides; by default the versions' own monitor.
        mode: Its direction, "min" or "max"; needed if the versions do not tell.
        may_fall: By metric, how far the challenger may lie below the holder.
        may_rise: By metric, how far it may lie above.
        reason: Your own words for the history, such as a ticket or a job's address.
        force: With `version`, do not compare it with the holder or hold it back.
        dry_run: Change nothing, and return what would happen.
        tracking_uri: The store; None for the one that MLflow would use.

    Raises:
        TrackstopError: If the store, the model or the version does not exist or may not be read.

    Example:
        >>> import trackstop as ts
        >>> ts.promote("digits", min_gain=0.005).reason  # doctest: +SKIP
        '@champion goes to version 3 (val_loss 0.071), which beats version 1 (val_loss 0.094).'
        >>> def squared_errors(model):
        ...     return (model.predict(x_today)[:, 0] - y_today) ** 2
        >>> ts.promote("demand", evaluate=squared_errors).interval  # doctest: +SKIP
        (0.012, 0.031)
    """
    _require_target(name, alias, reason)
    require_number("min_gain", min_gain, 0)
    if version is not None:
        require_int("version", version, 1)
    require(not force or version is not None, "force", force, "a version to force as well")
    _require_evaluation(evaluate, confidence, monitor, mode)
    bounds = Bounds(_limits("may_fall", may_fall), _limits("may_rise", may_rise))
    with plain_errors():
        client = connect(tracking_uri)
        versions, runs = Versions(client, name), Runs(client, needs_score=evaluate is None)
        gates = Gates(versions, runs, bounds)
        evaluator = Evaluator(versions, evaluate, monitor, mode) if evaluate else None

        def choose(current: Alias) -> Choice:
            contest = Contest(current, versions, runs, gates, min_gain)
            named = None if version is None else versions.get(version)
            choice = settle_named(contest, named, force=force) if named else None
            if choice is None and evaluator:
                from trackstop.registry import by_evaluation  # SciPy is slow to import.

                choice = by_evaluation.choose(contest, evaluator, confidence, named)
            elif choice is None:
                choice = (
                    by_stored.judge(contest, named) if named else by_stored.choose_best(contest)
                )
            if choice.version is None and not dry_run and (named or versions.all):
                current.note_seen(client, named or versions.all[0])
            return choice

        return _act(versions, alias, choose, reason, dry_run)


def rollback(
    name: str,
    *,
    alias: str = "champion",
    to: int | None = None,
    reason: str | None = None,
    dry_run: bool = False,
    tracking_uri: str | os.PathLike[str] | None = None,
) -> Promotion:
    """Give `alias` back to the version that held it before; each call goes one step further.

    Versions that have been deleted are skipped. At the start of the history nothing changes.
    Afterwards, only versions that are registered later are promoted without `force`.

    Args:
        name: The registered model.
        alias: The alias to move.
        to: The earlier holder to go back to. Such a call is safe to repeat.
        reason: Your own words for the history.
        dry_run: Change nothing, and return what would happen.
        tracking_uri: The store; None for the one that MLflow would use.

    Raises:
        TrackstopError: If the store or the model does not exist, or `to` never held the alias.

    Example:
        >>> import trackstop as ts
        >>> outcome = ts.rollback("digits", to=1, reason="misreads sevens")  # doctest: +SKIP
        >>> outcome.previous, outcome.version  # doctest: +SKIP
        (3, 1)
    """
    _require_target(name, alias, reason)
    if to is not None:
        require_int("to", to, 1)
    with plain_errors():
        versions = Versions(connect(tracking_uri), name)
        return _act(versions, alias, partial(choose_earlier, versions, to=to), reason, dry_run)


def _act(
    versions: Versions,
    alias_name: str,
    choose: Callable[[Alias], Choice],
    reason: str | None,
    dry_run: bool,
) -> Promotion:
    alias = Alias.read(versions.client, versions.name, alias_name)
    if dry_run:
        choice, previous = choose(alias.completed(versions)), alias.holder
    else:
        choice, previous = move_alias(versions, alias, choose, reason and mask_text(reason))
    return Promotion(
        promoted=choice.version is not None,
        version=choice.version.number if choice.version else previous,
        previous=previous,
        reason=f"Dry run: {choice.reason}" if dry_run and choice.version else choice.reason,
        verdict=choice.verdict,
        challenger=choice.challenger,
        scores=choice.scores,
        interval=choice.interval,
    )


def _require_target(name: str, alias: str, reason: str | None) -> None:
    names.require_model_name("name", name)
    require_alias(alias)
    if reason is not None:
        ok = isinstance(reason, str) and len(reason) <= _LONGEST_REASON
        require(ok, "reason", reason, f"a text of at most {_LONGEST_REASON} characters")


def _require_evaluation(
    evaluate: object, confidence: float, monitor: str | None, mode: Mode | None
) -> None:
    require(evaluate is None or callable(evaluate), "evaluate", evaluate, "a function of a model")
    require_number("confidence", confidence, 0, 1, ends="()")
    require_choice("mode", mode, ("min", "max", None))
    if monitor is not None:
        require_text("monitor", monitor)
    for option, value in (("monitor", monitor), ("mode", mode)):
        require(value is None or evaluate is not None, option, value, "evaluate as well")


def _limits(option: str, given: Mapping[str, float] | None) -> Mapping[str, float]:
    limits = {} if given is None else given
    require(isinstance(limits, Mapping), option, given, "a mapping such as {'recall': 0.01}")
    for metric, limit in limits.items():
        require_text(option, metric)
        require_number(option, limit, 0)
    return limits
