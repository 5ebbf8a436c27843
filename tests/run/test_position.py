"""Where the loop is, on its own."""

import math

from trackstop.run.position import Position


def after_epochs(count, limit, position=None):
    position = position or Position()
    position.enter_loop(limit)
    for _ in range(count):
        position.begin_epoch(position.next_epoch)
        position.count_check()
        position.end_epoch()
    return position


def after_plain_checks(count, position=None):
    position = position or Position()
    for _ in range(count):
        position.count_check()
        position.end_epoch()
    return position


def resumed(position, stopped=False):
    fresh = Position()
    fresh.resume(position.saved(), stopped=stopped)
    return fresh


def test_without_a_loop_each_check_ends_an_epoch():
    position = after_plain_checks(3)
    assert (position.epoch, position.has_loop, position.epochs_left) == (3, False, math.inf)
    assert (resumed(position).epoch, resumed(position).skip_check()) == (3, False)


def test_a_loop_starts_at_zero_after_a_baseline_and_a_second_counts_on():
    position = after_epochs(2, 5, after_plain_checks(1))
    assert (position.epoch, position.next_epoch, position.epochs_left) == (1, 2, 3)
    assert after_epochs(1, 9, position).epoch == 2


def test_a_resumed_script_skips_its_baseline_and_its_finished_phase():
    position = resumed(after_epochs(1, 9, after_epochs(2, 2, after_plain_checks(1))))
    assert (position.epoch, position.is_catching_up) == (3, True)
    assert [position.skip_check(), position.skip_check()] == [True, False]
    assert [position.skip_loop(2), position.skip_loop(9)] == [True, False]


def test_a_phase_with_another_limit_is_not_skipped():
    assert not resumed(after_epochs(1, 9, after_epochs(2, 2))).skip_loop(3)


def test_a_plain_loop_that_had_been_stopped_repeats_one_check():
    position = resumed(after_plain_checks(2), stopped=True)
    assert [position.skip_check(), position.skip_check()] == [True, False]


def test_an_epoch_that_was_restored_half_way_is_trained_again():
    saved = after_epochs(2, 5)
    saved.begin_epoch(2)
    position = Position()
    position.restore(saved.saved())
    after_plain_checks(1, position).enter_loop(5)
    assert (position.next_epoch, position.in_epoch) == (2, False)


def test_a_framework_goes_on_inside_the_epoch_that_it_was_saved_in():
    saved = Position()
    saved.follow_loop(None)
    saved.begin_epoch(4)
    position = Position()
    position.restore(saved.saved())
    position.follow_loop(10)
    assert (position.epoch, position.next_epoch, position.epochs_left) == (4, 5, 5)
