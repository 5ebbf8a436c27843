"""What holds for every curve. The profile in conftest.py seeds the search."""

import json
import math
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from trackstop import AllOf, EarlyStopping, PlateauDecay, replay
from trackstop.controllers.combined import Controllers

# Quarters make ties and exact margins common.
values = st.integers(-8, 8).map(lambda n: n / 4) | st.sampled_from([math.nan, math.inf, -math.inf])
curves = st.lists(values | st.floats(-1e6, 1e6), max_size=20)
ties = st.sampled_from(["miss", "improve"])
margins = {"min_delta": st.sampled_from([0, 0.25, 0.5]), "relative": st.booleans()}
rules = st.builds(EarlyStopping, st.integers(1, 5), min_checks=st.integers(0, 6), **margins)
plateaus = st.builds(
    PlateauDecay, patience=st.integers(1, 3), cooldown=st.integers(0, 2), **margins
)


@given(curves, rules, ties, st.integers(0, 3))
def test_best_is_the_optimum_of_the_checks_made(curve, rule, ties, ignore_first):
    found = replay(curve, rule, ties=ties, ignore_first=ignore_first)
    eligible = [i for i in range(ignore_first, found.checks) if math.isfinite(curve[i])]
    in_order = eligible if ties == "miss" else reversed(eligible)
    assert found.best_index == min(in_order, key=curve.__getitem__, default=None)


@given(curves, st.integers(1, 5))
def test_a_run_stops_patience_checks_after_its_best(curve, patience):
    found = replay([0.0, *curve, *[1.0] * patience], EarlyStopping(patience))
    assert found.checks == found.best_index + 1 + patience


@given(curves, rules, ties)
def test_maximising_mirrors_minimising(curve, rule, ties):
    low = replay(curve, rule, ties=ties)
    high = replay([-value for value in curve], rule, mode="max", ties=ties)
    assert (low.checks, low.best_index, low.reason) == (high.checks, high.best_index, high.reason)


@given(curves, rules)
def test_more_patience_never_stops_sooner(curve, rule):
    longer = replace(rule, patience=rule.patience + 1)
    assert replay(curve, longer).checks >= replay(curve, rule).checks


@given(curves, rules, rules)
def test_a_list_stops_with_its_first_rule_and_all_of_no_sooner_than_its_last(curve, a, b):
    alone = replay(curve, a).checks, replay(curve, b).checks
    assert replay(curve, [a, b]).checks == min(alone)
    assert replay(curve, AllOf(a, b)).checks >= max(alone)


@given(curves, rules, rules, plateaus)
def test_saving_and_loading_at_every_check_changes_nothing(curve, a, b, plateau):
    judge = Controllers("loss", "min", [a, AllOf(a, b), b], [plateau])
    kept = loaded = judge.start()
    for epoch, value in enumerate(curve):
        kept, _, cuts = judge.step(kept, {"loss": value}, epoch)
        loaded, _, loaded_cuts = judge.step(loaded, {"loss": value}, epoch)
        assert (loaded.decision, loaded.best, loaded_cuts) == (kept.decision, kept.best, cuts)
        loaded = judge.load(json.loads(json.dumps(judge.dump(loaded))))
