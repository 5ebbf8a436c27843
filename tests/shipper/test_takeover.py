"""A takeover that goes wrong half-way, and folders that are not what they seem."""

import shutil

import pytest
from msgspec.structs import replace
from support import proxy as faults
from support.delivered import points, runs
from support.scripted import assert_same, play, small_model, stamp, weights_at
from support.servers import wait_for

import trackstop as ts
from trackstop.journal.folder import RunFolder
from trackstop.journal.receipt import Receipt
from trackstop.journal.records import now
from trackstop.store.holders import LEASE_SECONDS, current_claim, holder_numbers

VALUES = [0.9, 0.8, 0.7, 0.5, 0.6]


class Crash(Exception):
    pass


def crash_in(last, **options):
    """Train until the check of the epoch `last`, which does not get to its end."""

    def crash(run, epoch):
        if epoch == last:
            raise Crash

    with pytest.raises(Crash):
        play(VALUES, after=crash, **options)


def copy_in(chosen, source, target):
    """An `after` for `play`, which copies a directory of runs in one epoch."""

    def copy(run, epoch):
        if epoch == chosen:
            run._lifecycle.loop.checkpoints.flush()
            shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*"))

    return copy


def change_claim(client, name, *, as_next_holder=False, **changes):
    (stored,) = runs(client, name)
    number = holder_numbers(stored.data.tags)[-1] + as_next_holder
    claim = replace(current_claim(stored.data.tags), **changes)
    client.set_tag(stored.info.run_id, *claim.as_tag(number))


@pytest.fixture
def on(server, name, tmp_path):
    """Gives the options of a training on the machine of this name."""
    options = {"experiment": name, "resume": "key", "tracking_uri": server}
    return lambda machine, **more: options | {"directory": tmp_path / machine} | more


def test_a_stale_folder_is_replaced_even_if_the_answer_to_its_claim_is_lost(proxy, on):
    crash_in(1, **on("a"))
    crash_in(3, **on("b"))
    proxy.inject(faults.lose_answer, on="set-tag", times=1)
    assert len(play(VALUES, **on("a", tracking_uri=proxy.url)).decisions) == 2


def test_the_loser_of_a_race_for_the_claim_trains_nothing(remote, proxy, name, on):
    def rival_writes_later(exchange):
        answer = exchange.forward()
        change_claim(remote, name, attempt="rival", machine="another")
        exchange.answer(*answer)

    def rival_renews(exchange):
        if race.hits:
            change_claim(remote, name, time=now())
        exchange.pass_on()

    crash_in(1, **on("a"))
    race = proxy.inject(rival_writes_later, on="set-tag", times=1)
    with proxy.inject(rival_renews, on="runs/search"), pytest.raises(ts.TrackstopError) as raised:
        play(VALUES, after=lambda *_: pytest.fail("It trains."), **on("b", tracking_uri=proxy.url))
    assert "is alive" in str(raised.value)
    assert len(runs(remote, name)) == 1


def test_a_finished_run_gives_its_final_best_although_an_older_copy_is_left(remote, name, on):
    crash_in(1, **on("a"))
    (stored,) = runs(remote, name)
    run_id, place = stored.info.run_id, current_claim(stored.data.tags).saved
    older = remote.download_artifacts(run_id, "checkpoint/saved", str(on("a")["directory"].parent))
    play(VALUES, **on("b"))
    # As if that machine had died between setting the status and deleting the copy.
    remote.log_artifacts(run_id, older, "checkpoint/saved")
    change_claim(remote, name, phase="ending", saved=place)
    again = play(VALUES, **on("a"))
    assert (again.decisions, again.result.best_epoch) == ([], 3)
    assert_same(again.model, weights_at(3))


def test_weights_that_a_repeated_epoch_has_made_again_are_delivered(on, server):
    """Their values are those of the uploaded ones, but their files' bytes need not be."""
    for machine in (2, 3, 4):
        crash_in(machine, **on(str(machine), keep=ts.Keep(5)))
    result = play(VALUES, **on("last", keep=ts.Keep(5))).result
    assert result.synced
    assert_same(ts.load_weights(small_model(), result.run_id, tracking_uri=server), weights_at(3))


def test_an_artifact_that_arrived_after_the_copy_is_not_missed(proxy, on, warned):
    def after_the_copy(exchange):
        wait_for(lambda: any("journal.jsonl.gz" in each for each in proxy.requests))
        exchange.pass_on()

    def log_and_crash(run, epoch):
        if epoch == 1:
            run.log_text("Late.", "late.txt")
            raise Crash

    with proxy.inject(after_the_copy, on="late.txt"), pytest.raises(Crash):
        play(VALUES, after=log_and_crash, **on("a", tracking_uri=proxy.url))
    play(VALUES, **on("b"))
    assert not warned("damaged or gone")


def test_weights_load_although_training_replaces_them_meanwhile(remote, proxy, name, on):
    def finish_first(exchange):
        play(VALUES, **on("b"))
        exchange.pass_on()

    crash_in(1, **on("a"))
    run_id = runs(remote, name)[0].info.run_id
    remote.delete_tag(run_id, "trackstop.stop_reason")  # As while it trains.
    proxy.inject(finish_first, on="best.safetensors", times=1)
    assert_same(ts.load_weights(small_model(), run_id, tracking_uri=proxy.url), weights_at(3))


def test_a_new_machine_keeps_the_journal_that_its_receipt_counts_in(on):
    crash_in(3, **on("a"))
    (folder,) = map(RunFolder, on("a")["directory"].glob("key-*"))

    def require_same_beginning(run, epoch):
        (journal,) = on("b")["directory"].glob("key-*/journal.jsonl")
        assert journal.read_bytes().startswith(folder.journal.read_bytes())

    play(VALUES, after=require_same_beginning, **on("b"))


def test_a_run_whose_journal_a_power_cut_has_emptied_goes_on(client, name, on):
    options = on("a", tracking_uri=None)
    crash_in(3, **options)
    (folder,) = map(RunFolder, options["directory"].glob("key-*"))
    replace(Receipt.load(folder.receipt), history=None, ended=None).save(folder.receipt)
    folder.journal.write_bytes(b"")
    run = play(VALUES, **options)
    assert (len(run.decisions), run.result.synced) == (2, True)
    assert len(runs(client, name)) == 1
    assert len(points(client, run.result.run_id, "val_loss")) == 5


def test_a_new_run_does_not_take_the_receipt_of_another_for_its_own(client, name, on):
    options = on("a", tracking_uri=None)
    crash_in(0, **options, params={"hidden": 4})
    (folder,) = map(RunFolder, options["directory"].glob("key-*"))
    Receipt(address=folder.address()).save(folder.receipt)
    folder.journal.unlink()
    assert play(VALUES, **options, params={"hidden": 8}).result.synced
    assert len(runs(client, name)) == 2


def test_a_superseded_folder_can_take_the_run_back(client, name, on):
    def lose_the_run(run, epoch):
        if epoch == 1:
            wait_for(lambda: run.id and len(points(client, run.id, "val_loss")) == 2)
            change_claim(client, name, as_next_holder=True, attempt="rival", phase="over")
            wait_for(lambda: run._lifecycle.loop.shipper.is_superseded)

    options = on("a", tracking_uri=None)
    with pytest.raises(ts.TrackstopError, match="gone on elsewhere"):
        play(VALUES, after=lose_the_run, **options)
    result = play(VALUES, **options).result
    assert (result.reason, result.best_epoch, result.synced) == ("completed", 3, True)


def test_a_backup_with_an_old_journal_and_the_last_receipt_is_stale(client, name, on, tmp_path):
    back_up = copy_in(1, tmp_path / "a", tmp_path / "backup")
    play(VALUES, after=back_up, **on("a", tracking_uri=None))
    shutil.copytree(tmp_path / "a", tmp_path / "backup", dirs_exist_ok=True)
    assert [each.state for each in ts.sync(tmp_path / "backup")] == ["superseded"]
    again = play(VALUES, **on("backup", tracking_uri=None))
    assert (again.decisions, again.result.best_epoch) == ([], 3)
    assert [each.info.status for each in runs(client, name)] == ["FINISHED"]


def test_the_disk_of_a_machine_that_has_just_died_is_synced(client, name, on, tmp_path):
    copy_early = copy_in(1, tmp_path / "a", tmp_path / "early")
    play(VALUES, after=copy_early, **on("a", tracking_uri=None, offline=True))
    ts.sync(tmp_path / "early")
    almost_silent = now() - int(LEASE_SECONDS - 2) * 1000
    change_claim(client, name, phase="training", machine="another", time=almost_silent)
    assert [each.state for each in ts.sync(tmp_path / "a")] == ["delivered"]


def test_a_damaged_file_that_the_state_does_not_need_costs_no_epoch(on):
    crash_in(1, **on("a"))
    crash_in(3, **on("a", offline=True))
    newest = max(on("a")["directory"].glob("key-*/best-*"), key=lambda each: int(each.name[5:]))
    (newest / "best.safetensors").write_bytes(b"")
    assert len(play(VALUES, **on("a")).decisions) == 2


def test_the_last_weights_of_an_interruption_do_not_pass_for_those_of_the_end(on, server):
    with pytest.raises(KeyboardInterrupt), ts.track(small_model(), **on("a", progress=False)):
        raise KeyboardInterrupt
    run_id = play(VALUES, **on("a")).result.run_id
    with pytest.raises(ts.TrackstopError, match="no last weights"):
        ts.load_weights(small_model(), run_id, "last", tracking_uri=server)


def from_own_checkpoint(state, values, **options):
    """Go on as a framework's callback does; return the run and the state after each check."""
    model, states = small_model(), {}
    run = ts.track(model, progress=False, **options | {"resume": None})
    if state:
        run.load_state_dict(state)
    with run:
        for epoch in range(run.epoch, len(values)):
            stamp(model, epoch)
            run.check(val_loss=values[epoch])
            states[epoch] = run.state_dict() if run.id else None
    return model, run.result, states


def test_checkpoints_of_ones_own_go_from_machine_to_machine_and_back(remote, on):
    _, _, states = from_own_checkpoint(None, VALUES[:3], **on("a"))
    _, _, states = from_own_checkpoint(states[0], VALUES[:4], **on("b"))
    model, result, _ = from_own_checkpoint(states[3], VALUES, **on("a"))
    assert_same(model, weights_at(3))
    assert len(points(remote, result.run_id, "val_loss")) == len(VALUES)
