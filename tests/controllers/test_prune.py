import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trackstop as ts

NAN = math.nan


def curve(floor, length=60):
    return [floor + 1 / n for n in range(1, length + 1)]


GOOD = [curve(0.1 + n / 100) for n in range(10)]


def pruned_at(values, siblings, rule=None, **options):
    result = ts.replay(values, rule or ts.Prune(), siblings=siblings, **options)
    return result.checks if result.reason == "pruned" else None


def test_a_hopeless_run_is_pruned_at_its_third_check():
    assert pruned_at(curve(2), GOOD) == 3
    assert pruned_at(curve(2), GOOD[:1]) == 3


@pytest.mark.parametrize("siblings", [[], [[]], [[NAN] * 60], [[-math.inf] * 60], [curve(2)] * 9])
def test_nothing_is_pruned_without_a_sibling_that_is_ahead(siblings):
    assert pruned_at(curve(2), siblings) is None


def test_a_closer_run_lasts_longer_and_more_caution_prunes_later():
    assert pruned_at(curve(2), GOOD) < pruned_at(curve(0.25), GOOD) < pruned_at(curve(0.15), GOOD)
    assert pruned_at(curve(0.25), GOOD) < pruned_at(curve(0.25), GOOD, ts.Prune(2))


def test_a_run_that_is_catching_up_is_spared():
    assert pruned_at([3 * 0.5**n for n in range(60)], [[0.7] * 60] * 10) is None


def test_noise_earns_the_benefit_of_the_doubt():
    siblings = [[2.0, *[0.95] * 40]] * 3
    assert pruned_at([2.0, *[1.0] * 40], siblings) is not None
    assert pruned_at([2.0, 1.5, *[1.0, 1.3] * 20], siblings) is None


def test_siblings_are_compared_at_the_same_check():
    assert pruned_at([1.0] * 60, [[2.0] * 30 + [0.1] * 30]) in range(31, 36)


def test_a_short_sibling_counts_with_what_it_has_reached():
    assert pruned_at([1.0] * 60, [[0.5]]) == 3
    assert pruned_at([1.0] * 60, [[1.5, NAN, 1.2]]) is None


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 0), (1, -5), (-100, 100)])
def test_scale_offset_and_direction_change_nothing(scale, offset):
    own, *siblings = [[scale * v + offset for v in each] for each in [curve(0.253), *GOOD]]
    mode = "min" if scale > 0 else "max"
    assert pruned_at(own, siblings, mode=mode) == pruned_at(curve(0.253), GOOD) > 3


def test_ignored_checks_count_for_no_sibling():
    lucky_start = [[0.0, 0.0, *curve(3)], [0.0]]
    assert pruned_at(curve(1), lucky_start, ignore_first=2) is None
    assert pruned_at(curve(2), GOOD, ignore_first=2) == 5


def test_a_run_without_a_finite_value_ends():
    result = ts.replay([NAN] * 9, ts.Prune(), siblings=GOOD)
    assert (result.checks, result.reason) == (3, "non_finite")


def test_frequent_checks_do_not_bring_the_first_review_forward():
    assert pruned_at(curve(2, 5000), [curve(0, 5000)]) in range(100, 112)


def test_long_runs_keep_a_small_state_and_read_little_of_their_siblings():
    class Counted(list):
        read = 0

        def __getitem__(self, part):
            Counted.read += len(values := super().__getitem__(part))
            return values

    rule, siblings = ts.Prune(), [Counted(curve(1, 10_000))]
    state = rule.start()
    for index, value in enumerate(curve(0, 10_000)):
        seen = ts.Observation(index, index, {"loss": value}, "loss", "min", siblings=siblings)
        state, events = rule.step(state, seen)
        assert not events
    assert len(json.dumps(state)) < 500
    assert 0 < Counted.read < 10_000


@given(
    st.lists(st.floats(), max_size=30),
    st.lists(st.lists(st.lists(st.floats(), max_size=30), max_size=3), min_size=1, max_size=3),
)
def test_a_leader_survives_changing_siblings_and_a_saved_state_decides_alike(values, views):
    rule = ts.Prune()
    state = saved = rule.start()
    for index, value in enumerate(values):
        siblings = views[index % len(views)]
        seen = ts.Observation(index, index, {"loss": value}, "loss", "min", siblings=siblings)
        state, events = rule.step(state, seen)
        saved, after_resume = rule.step(json.loads(json.dumps(saved, allow_nan=False)), seen)
        assert events == after_resume
        if events:
            theirs = [v for each in siblings for v in each[: index + 1] if math.isfinite(v)]
            own = filter(math.isfinite, values[: index + 1])
            assert min(theirs) < min(own, default=math.inf)


def test_same_takes_a_name_or_several():
    assert ts.Prune(same="seed").same == ("seed",)
    assert ts.Prune(same=["seed", "fold"]) == ts.Prune(same=("seed", "fold"))
    assert ts.Prune().same == ()
    assert ts.Prune.needs_siblings


@pytest.mark.parametrize(
    "options",
    [{"caution": 0}, {"caution": "seed"}, {"same": 1}, {"same": [""]}, {"same": {"a": 1}}],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        ts.Prune(**options)
