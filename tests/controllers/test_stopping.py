"""Stop rules, on short hand-written curves. Lower is better unless a test says otherwise."""

import json
import math
from dataclasses import dataclass

import pytest

from trackstop import AllOf, EarlyStopping, Threshold, TimeLimit, replay
from trackstop.controllers.combined import Controllers
from trackstop.controllers.comparison import resolve_mode
from trackstop.events import Checked, Improved, PatienceCounted, Stopped

NAN, INF = math.nan, math.inf


def controllers(*rules, **options):
    return Controllers("val_loss", options.pop("mode", "min"), rules, **options)


def play(judge, checks, state=None, **context):
    """The state after each check, up to a stop. `context` holds one list per field."""
    standings = [state or judge.start()]
    for index, check in enumerate(checks):
        metrics = check if isinstance(check, dict) else {"val_loss": check}
        now = {field: values[index] for field, values in context.items()}
        standings.append(judge.step(standings[-1], metrics, index, **now)[0])
        if standings[-1].stopped:
            break
    return standings[1:]


def counters(standings):
    return [state.decision.patience_counter for state in standings]


def outcome(values, stop, **options):
    found = replay(values, stop, **options)
    return found.checks, found.best_index, found.reason


def resumed(old, state, new):
    return new.load(json.loads(json.dumps(old.dump(state))))


def test_a_loop_that_just_ends_keeps_its_best():
    assert outcome([1.0, 0.8, 0.5, 0.6, 0.7], EarlyStopping(5)) == (5, 2, "completed")


def test_best_is_compared_with_the_best_not_the_last():
    standings = play(controllers(), [0.5, 0.9, 0.7])
    assert [state.decision.is_best for state in standings] == [True, False, False]
    assert counters(standings) == [0, 1, 2]


def test_a_rule_can_be_reused_across_folds():
    rule = EarlyStopping(2)
    assert replay([0.1, 0.2, 0.3], rule).reason == "patience"
    assert outcome([0.9, 0.8, 0.7], rule) == (3, 2, "completed")


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("bad", [NAN, INF, -INF, None])
def test_non_finite_values_are_misses(bad, mode):
    assert outcome([0.5, bad, bad, 0.5], EarlyStopping(2), mode=mode) == (3, 0, "non_finite")


def test_a_first_nan_is_not_best():
    assert replay([NAN, 0.9, 0.8], EarlyStopping(2)).best_value == 0.8


def test_all_nan_gives_no_best_and_says_so():
    judge = controllers()
    last = play(judge, [NAN, NAN])[-1]
    assert last.best is None
    assert judge.ending(last).reason == "non_finite"
    assert "No check gave a finite val_loss" in judge.ending(last).message


def test_check_finite_stops_at_the_first_nan():
    assert outcome([0.5, NAN, 0.1], EarlyStopping(9, check_finite=True)) == (2, 0, "non_finite")


def test_a_flat_curve_stops_with_the_first_check_as_best():
    standings = play(controllers(EarlyStopping(3)), [0.5] * 9)
    assert counters(standings) == [0, 1, 2, 3]
    assert standings[-1].best.epoch == 0
    assert standings[-1].decision.message == "val_loss did not improve for 3 checks in a row."


def test_ties_can_count_as_gains():
    assert outcome([0.5] * 9, EarlyStopping(1), ties="improve") == (9, 8, "completed")


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        ({"min_delta": 0.1}, [1.0, 1.05, 0.95, 0.85], [0, 1, 2, 0]),
        ({"min_delta": 0.25}, [1.0, 0.75], [0, 1]),  # Meeting the margin is not exceeding it.
        ({"min_delta": 0.1}, [1.0, 0.96, 0.92, 0.88], [0, 1, 2, 0]),  # Small gains add up.
        ({"min_delta": 0.1, "relative": True}, [100, 95, 89], [0, 1, 0]),
        ({"min_delta": 0.1, "relative": True}, [-100, -95, -105, -111], [0, 1, 2, 0]),
        ({"baseline": 0.5}, [0.9, 0.7, 0.5, 0.4], [1, 2, 3, 0]),
    ],
)
def test_a_check_must_beat_the_anchor_by_the_margin(options, values, expected):
    assert counters(play(controllers(EarlyStopping(9, **options)), values)) == expected


def test_the_margin_does_not_decide_what_is_best():
    standings = play(controllers(EarlyStopping(9, min_delta=0.01)), [0.5, 0.495, 0.6])
    assert counters(standings) == [0, 1, 2]
    assert (standings[-1].best.value, standings[-1].best.epoch) == (0.495, 1)


def test_direction_is_guessed_only_for_a_loss():
    assert resolve_mode("val/Loss", None) == "min"
    for monitor in ("f1", "loss_scale"):
        with pytest.raises(ValueError, match="pass mode='max'"):
            resolve_mode(monitor, None)


@pytest.mark.parametrize(
    "judge",
    [
        Controllers("val_los", "min", ignore_first=3),
        controllers(EarlyStopping(monitor="val_los", mode="min")),
    ],
)
def test_a_misspelt_monitor_raises_at_the_first_check(judge):
    with pytest.raises(ValueError, match=r"'val_los'.*\['val_loss'\]"):
        play(judge, [0.5])


def test_a_spurious_early_best_can_be_ignored():
    values = [0.1, 0.9, 0.8, 0.7, 0.6, 0.65, 0.66, 0.1]
    assert outcome(values, EarlyStopping(2), ignore_first=3) == (7, 4, "patience")


def test_ignored_checks_are_still_reported():
    judge = controllers(Threshold(target=1), ignore_first=1)
    state, events, _ = judge.step(judge.start(), {"val_loss": 0.1}, 0)
    assert [type(event) for event in events] == [Checked]
    assert judge.ending(state).reason == "completed"


def test_a_stop_held_back_by_min_checks_does_not_fire_after_a_recovery():
    rule = EarlyStopping(2, min_checks=6)
    assert outcome([1.0, 1.1, 1.2, 0.9, 0.8, 0.7, 0.6], rule) == (7, 6, "completed")
    assert outcome([1.0] * 9, rule) == (6, 0, "patience")


def test_a_list_stops_with_any_rule_and_all_of_with_every_rule():
    accuracies = [0.5, 0.6, 0.7, 0.7, 0.7, 0.7]
    checks = [{"val_loss": loss, "acc": acc} for loss, acc in enumerate(accuracies)]
    rules = EarlyStopping(2), EarlyStopping(2, monitor="acc", mode="max")
    assert len(play(controllers(*rules), checks)) == 3
    both = play(controllers(AllOf(*rules)), checks)
    assert (len(both), both[-1].best.index) == (5, 0)
    assert "val_loss did not" in both[-1].stopped.message and "acc did" in both[-1].stopped.message


def test_all_of_needs_its_rules_to_agree_at_one_check():
    rule = AllOf(Threshold(target=0.5), AllOf(EarlyStopping(2)))
    assert outcome([0.4, 0.9, 0.9, 0.45], rule) == (4, 0, "target")


def test_patience_counts_checks_not_epochs():
    judge = controllers(EarlyStopping(2))
    state, stops = judge.start(), []
    for epoch in (4, 9, 14):
        state, _, _ = judge.step(state, {"val_loss": 0.5}, epoch)
        stops.append(state.decision.should_stop)
    assert (stops, state.best.epoch) == ([False, False, True], 4)


def test_the_best_carries_the_other_metrics_of_its_check():
    checks = [{"val_loss": v, "acc": a} for v, a in [(0.5, 0.7), (0.2, 0.8), (0.3, 0.9)]]
    assert play(controllers(), checks)[-1].best.metrics["acc"] == 0.8


@pytest.mark.parametrize(
    ("rule", "mode", "values", "expected"),
    [
        (Threshold(target=0.5), "min", [0.9, 0.5, 0.1], (2, 1, "target")),
        (Threshold(target=0.9), "max", [0.5, INF, 0.95], (3, 2, "target")),
        (Threshold(diverged=2), "min", [1, 2, 2.1, 0], (3, 0, "diverged")),
        (Threshold(diverged=0.1), "max", [0.5, 0.05], (2, 0, "diverged")),
        (Threshold(diverged=2), "min", [1, NAN, 0], (2, 0, "non_finite")),
        (Threshold(target=0), "min", [1, 0], (2, 1, "target")),
    ],
)
def test_thresholds(rule, mode, values, expected):
    assert outcome(values, rule, mode=mode) == expected


def test_a_time_limit_stops_at_the_first_check_past_it():
    standings = play(controllers(TimeLimit(60)), [3, 2, 1], elapsed=[59.9, 60, 90])
    assert [state.decision.reason for state in standings] == [None, "time_limit"]


@pytest.mark.parametrize(
    ("rule", "value", "checks"),
    [
        (EarlyStopping(2), 0.5, 5),
        (EarlyStopping(2, wait_for_schedule=False), 0.5, 3),
        (EarlyStopping(2), NAN, 3),
    ],
)
def test_a_plateau_waits_for_the_drops_of_a_schedule(rule, value, checks):
    drops_left = [2, 2, 2, 1, 1, 1, 0, 0, 0, 0]
    assert len(play(controllers(rule), [0.5] + [value] * 9, drops_left=drops_left)) == checks


def test_a_drop_that_brought_a_gain_earns_the_wait_for_the_next():
    values = [0.5, 0.5, 0.5, 0.5, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4, 0.1]
    drops_left = [3, 3, 3, 2, 2, 2, 2, 2, 1, 1, 1, 0]
    assert len(play(controllers(EarlyStopping(2)), values, drops_left=drops_left)) == 10


def test_resume_keeps_the_counter():
    judge = controllers(EarlyStopping(3))
    saved = play(judge, [1.0, 0.9, 0.95, 0.96])[-1]
    last = play(judge, [0.97], resumed(judge, saved, judge))[-1]
    assert (last.decision.reason, last.best.epoch, last.checks) == ("patience", 1, 5)


def test_resume_applies_new_settings_to_the_old_count():
    old, new = controllers(EarlyStopping(3)), controllers(TimeLimit(60), EarlyStopping(10))
    saved = play(old, [1.0, 0.9, 0.95, 0.96])[-1]
    assert counters(play(new, [0.97] * 20, resumed(old, saved, new))) == list(range(3, 11))


def test_events_tell_the_story_of_a_check_in_order():
    judge = controllers(EarlyStopping(1))
    state, first, _ = judge.step(judge.start(), {"val_loss": 0.5}, 0)
    state, second, _ = judge.step(state, {"val_loss": 0.6}, 1)
    assert first[1:] == [Improved(0, 0, 0.5, None), PatienceCounted("val_loss", 0, 1)]
    assert [type(event) for event in second] == [Checked, PatienceCounted, Stopped]


def test_a_stop_is_announced_once_and_stays():
    judge = controllers(EarlyStopping(1))
    state, events, _ = judge.step(play(judge, [0.5, 0.6])[-1], {"val_loss": 0.7}, 2)
    assert state.decision.should_stop
    assert not any(isinstance(event, Stopped) for event in events)


def test_a_decision_cannot_be_mistaken_for_a_flag():
    with pytest.raises(TypeError, match="should_stop"):
        bool(controllers().start().decision)


@dataclass(frozen=True)
class Gap:
    """A user's rule: stop after two checks with the validation loss far above the training loss."""

    limit: float

    def start(self):
        return 0

    def step(self, wide, seen):
        wide = wide + 1 if seen.value - seen.metric("train_loss") > self.limit else 0
        return wide, [Stopped("overfit", "The losses have parted.")] if wide == 2 else []


def test_a_users_rule_stops_combines_and_resumes():
    judge = controllers(AllOf(Gap(0.3), EarlyStopping(1)))
    checks = [{"val_loss": 1.0, "train_loss": train} for train in (0.9, 0.5, 0.4, 0.3)]
    saved = play(judge, checks[:2])[-1]
    last = play(judge, checks[2:], resumed(judge, saved, judge))[-1]
    assert (last.checks, last.decision.reason) == (3, "overfit")


def test_replay_of_nothing_has_no_best():
    assert outcome([], None) == (0, None, "completed")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: EarlyStopping(0), "patience=0 .* at least 1"),
        (lambda: EarlyStopping(2.5), "patience=2.5"),
        (lambda: EarlyStopping(True), "patience=True"),
        (lambda: EarlyStopping("val_loss"), "patience='val_loss'"),
        (lambda: EarlyStopping(min_delta=-0.1), "min_delta=-0.1"),
        (lambda: EarlyStopping(min_delta=NAN), "min_delta=nan"),
        (lambda: EarlyStopping(relative="rel"), "relative='rel'"),
        (lambda: EarlyStopping(min_checks=-1), "min_checks=-1"),
        (lambda: EarlyStopping(mode="auto"), "'min' or 'max'"),
        (lambda: EarlyStopping(monitor="f1"), "needs a direction"),
        (lambda: EarlyStopping(monitor=""), "monitor=''"),
        (lambda: EarlyStopping(baseline=INF), "baseline=inf"),
        (lambda: EarlyStopping(check_finite="no"), "check_finite='no'"),
        (lambda: Threshold(), "nothing to watch"),
        (lambda: Threshold(target=NAN), "target=nan"),
        (lambda: TimeLimit(0), "seconds=0"),
        (lambda: AllOf(), "at least one rule"),
        (lambda: AllOf([EarlyStopping()]), "AllOf rule="),
        (lambda: controllers(7), "stop=7"),
        (lambda: controllers(EarlyStopping), "stop=<class"),
        (lambda: controllers(EarlyStopping(mode="max")), "the run's mode"),
        (lambda: controllers(Threshold(target=2, diverged=1)), "better than diverged=1"),
        (lambda: controllers(ties="keep"), "'miss' or 'improve'"),
        (lambda: controllers(ignore_first=-1), "ignore_first=-1"),
        (
            lambda: replay([1], [EarlyStopping(monitor="a_loss"), EarlyStopping(monitor="loss")]),
            "one curve",
        ),
    ],
)
def test_wrong_options_raise_naming_the_value(build, message):
    with pytest.raises(ValueError, match=message):
        build()
