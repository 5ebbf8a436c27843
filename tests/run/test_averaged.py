"""`run.averaged()` in a run: checks, endings, rewinds, resumes and the registered model."""

import io
import signal

import mlflow
import pytest
import torch
from support.averaging import X, average_in, build, copy_of, evaluate, step, train
from support.scripted import assert_same, small_model, warnings_in

import trackstop as ts


class CrashError(Exception):
    pass


@pytest.mark.parametrize("compiled", [False, True])
def test_the_registered_model_is_the_validated_average(client, name, caplog, compiled):
    model, optimizer = build()
    tracked = torch.compile(model, backend="eager") if compiled else model
    options = {"experiment": name, "register": name, "progress": False}
    with ts.track(tracked, optimizer, average=ts.Average(), **options) as run:
        validated = []
        for epoch in run.epochs(3):
            step(tracked, optimizer, 20)
            run.log(val_loss_of_training_weights=evaluate(tracked))
            with run.averaged():
                validated.append(copy_of(model))
                run.check(val_loss=evaluate(tracked) + (epoch != 1))
    assert warnings_in(caplog) == []
    assert_same(model, validated[1])
    assert_same(ts.load_weights(small_model(), run.result), validated[1])
    served = mlflow.pyfunc.load_model(run.result.model_uri).predict(X.numpy())
    torch.testing.assert_close(torch.tensor(served), model(X))
    assert client.get_run(run.result.run_id).data.params["average"] == "Average"


def test_a_score_from_before_the_block_keeps_the_weights_that_earned_it(offline, caplog):
    model, optimizer = build()
    with ts.track(model, optimizer, average=ts.Average(), **offline) as run:
        step(model, optimizer, 20)
        loss = evaluate(model)
        with run.averaged():
            run.check(val_loss=loss)
    assert evaluate(model) == loss
    (warning,) = warnings_in(caplog)
    assert "Validate inside the block" in warning


def test_misuse_is_an_error_with_the_fix(offline):
    model, optimizer = build()
    run = ts.track(model, optimizer, **offline)
    with run, pytest.raises(ts.TrackstopError, match=r"pass average=ts.Average\(\)"):
        average_in(run, model)
    with ts.track(model, optimizer, average=ts.Average(), **offline) as run:
        step(model, optimizer, 5)
        average = average_in(run, model)
        with pytest.raises(ts.TrackstopError, match=r"inside `with run.averaged\(\):`"):
            run.check(val_loss=1.0)
        with pytest.raises(ts.TrackstopError, match="Keep only validation"), run.averaged():
            optimizer.step()
        assert_same(average_in(run, model), average)
    with pytest.raises(ts.TrackstopError, match=r"inside `with ts\.track"):
        run.averaged()


def test_an_optimizer_that_never_steps_is_an_error_at_the_first_check(offline):
    model, optimizer = build()
    idle = torch.optim.SGD(model.parameters())
    with ts.track(model, idle, average=ts.Average(), **offline) as run:
        next(run.epochs(3))
        step(model, optimizer)
        with pytest.raises(ts.TrackstopError, match="average= can have no effect"), run.averaged():
            run.check(val_loss=1.0)


def test_an_exception_puts_the_training_weights_back_also_from_nested_blocks(offline):
    model, optimizer = build()
    with (
        pytest.raises(CrashError),
        ts.track(model, optimizer, average=ts.Average(), **offline) as run,
    ):
        step(model, optimizer, 9)
        trained = copy_of(model)
        with torch.inference_mode(), run.averaged():
            assert_same(model, average_in(run, model))
            assert not torch.equal(model[0].weight, trained["0.weight"])
            raise CrashError
    assert_same(model, trained)


def test_ctrl_c_in_the_middle_of_a_swap_leaves_whole_training_weights(offline):
    class Interrupts(torch.overrides.TorchFunctionMode):
        copies = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.copies += function is torch.Tensor.copy_
            if function is torch.Tensor.copy_ and self.copies == 4:
                signal.raise_signal(signal.SIGINT)
            return function(*args, **(kwargs or {}))

    model, optimizer = build()
    with ts.track(model, optimizer, average=ts.Average(), **offline) as run:
        step(model, optimizer, 9)
        trained, average = copy_of(model), average_in(run, model)
        with pytest.raises(KeyboardInterrupt), Interrupts(), run.averaged():
            pytest.fail("The block must not begin.")
        assert_same(model, trained)
        assert_same(average_in(run, model), average)


def test_a_rewind_sends_training_and_the_average_back_to_the_best(offline):
    model, optimizer = build()
    decay = ts.PlateauDecay(patience=1, rewind=True)
    with ts.track(model, optimizer, average=ts.Average(), decay=decay, **offline) as run:
        validated = []
        for epoch in run.epochs(2):
            step(model, optimizer, 9)
            with run.averaged():
                validated.append(copy_of(model))
                run.check(val_loss=epoch)
        assert_same(model, validated[0])
        assert_same(average_in(run, model), validated[0])
        step(model, optimizer, 9)
        run.restore_best()
        assert_same(model, validated[0])
        assert_same(average_in(run, model), validated[0])


def thaw_at_two(seen, epoch, moment):
    if moment == "start":
        seen.model[0].requires_grad_(epoch >= 2)


@pytest.mark.parametrize(
    ("dtype", "moment", "ending"),
    [
        (torch.float32, "start", CrashError),
        (torch.float32, "before", SystemExit),
        (torch.bfloat16, "after", SystemExit),
    ],
)
def test_a_resume_is_bit_identical(offline, dtype, moment, ending):
    def interrupt(seen, epoch, now):
        thaw_at_two(seen, epoch, now)
        if (epoch, now) == (3, moment):
            if ending is CrashError:
                raise CrashError
            signal.raise_signal(signal.SIGTERM)

    options = {"make": lambda: small_model().to(dtype), **offline}
    whole = train(at=thaw_at_two, **options)
    with pytest.raises(ending):
        train(at=interrupt, resume="key", **options)
    resumed = train(at=thaw_at_two, resume="key", **options)
    assert list(resumed.trained) == [3, 4]
    for epoch in (3, 4):
        assert_same(resumed.trained[epoch], whole.trained[epoch])
        assert_same(resumed.validated[epoch], whole.validated[epoch])
    assert_same(resumed.model, copy_of(whole.model))
    assert_same(train(resume="key", **options).model, copy_of(whole.model))


def plain_loop(run, model, optimizer, crash):
    """Here a check ends the epoch, so the state is saved while the model holds the average."""
    for epoch in range(run.epoch, 5):
        step(model, optimizer, 18)
        crash(epoch == 3)
        with run.averaged():
            run.check(val_loss=evaluate(model))


def step_loop(run, model, optimizer, crash):
    with run.averaged():
        run.check(val_loss=evaluate(model))
    for number in run.steps(90):
        step(model, optimizer)
        crash(number == 60)
        if number % 18 == 17:
            with run.averaged():
                run.check(val_loss=evaluate(model))


@pytest.mark.parametrize("loop", [plain_loop, step_loop])
def test_other_loops_resume_bit_for_bit(offline, loop):
    def attempt(crashes=False, **options):
        def crash(is_time):
            if crashes and is_time:
                raise CrashError

        model, optimizer = build()
        with ts.track(model, optimizer, average=ts.Average(), **offline, **options) as run:
            loop(run, model, optimizer, crash)
            return copy_of(model), average_in(run, model)

    with pytest.raises(CrashError):
        attempt(crashes=True, resume="key")
    for resumed, whole in zip(attempt(resume="key"), attempt(), strict=True):
        assert_same(resumed, whole)


@pytest.mark.parametrize("when", [(4, "start"), (3, "after")], ids=["outside", "in the block"])
def test_a_checkpoint_of_ones_own_carries_the_average(offline, when):
    def save(seen, epoch, moment):
        if (epoch, moment) == when:
            states = [each.state_dict() for each in (seen.model, seen.optimizer, seen.run)]
            torch.save([*states, torch.get_rng_state()], file)

    file = io.BytesIO()
    whole = train(at=save, **offline)
    model, optimizer = build()
    run = ts.track(model, optimizer, average=ts.Average(), **offline)
    *states, random_state = torch.load(io.BytesIO(file.getvalue()))
    for each, state in zip((model, optimizer, run), states, strict=True):
        each.load_state_dict(state)
    with pytest.raises(CrashError), run:
        torch.set_rng_state(random_state)
        step(model, optimizer, 18)
        assert_same(model, whole.trained[4])
        assert_same(average_in(run, model), whole.validated[4])
        raise CrashError


def test_the_top_checkpoints_are_averages_and_the_last_is_what_was_trained(offline):
    def freeze_at_two(seen, epoch, moment):
        seen.model[0].requires_grad_(epoch < 2)

    seen = train(at=freeze_at_two, keep=ts.Keep(top=5, last=True), **offline)
    stored = [ts.load_weights(small_model(), seen.run.result, which=n) for n in range(1, 6)]
    by_loss = sorted(seen.validated.values(), key=loss_with)
    for model, validated in zip(stored, by_loss, strict=True):
        assert_same(model, validated)
    assert_same(ts.load_weights(small_model(), seen.run.result, which="last"), seen.trained[4])


def loss_with(weights):
    model = small_model()
    model.load_state_dict(weights)
    return evaluate(model)


def test_a_finished_run_is_extended_bit_for_bit(offline):
    train(epochs=3, resume="key", **offline)
    extended, whole = train(resume=ts.Resume("key", extend=True), **offline), train(**offline)
    assert list(extended.trained) == [3, 4]
    assert_same(extended.trained[4], whole.trained[4])
    assert_same(extended.validated[4], whole.validated[4])
