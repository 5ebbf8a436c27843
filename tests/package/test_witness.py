"""The model that is restored and served is the one that was validated."""

import functools
import random

import numpy as np
import pytest
import torch
from support import quirks
from support.packing import Watched, contents, holds, signature
from support.quirks import Quirky, X, package_of, predict, train
from torch import nn

import trackstop as ts
from trackstop.checkpoints import swapped
from trackstop.packaging import package, witness
from trackstop.run import registration

GLOBAL = {"gain": 1.0}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.02)


def assert_answers(model, expected):
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(X), expected)


def validate(model, offline, *args, register="m", **kwargs):
    """One check after one call. Returns the run and the call's outputs."""
    with ts.track(model.eval(), register=register, **offline) as run, torch.no_grad():
        outputs = model(*args, **kwargs)
        run.check(val_loss=1)
    return run, outputs


class Custom(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.linear, self.step = nn.Linear(4, 3), step

    def forward(self, x, **options):
        return self.step(self, x, **options)


@pytest.mark.parametrize("seed", range(24))
def test_served_outputs_equal_those_seen_at_the_best_check(offline, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    model = Quirky(choose.choice(["linear", "normed", "tied"]))
    loop = {
        "best": choose.randrange(4),
        "quirks": choose.sample(list(quirks.AT_EACH_EPOCH), 3),
        "around": choose.choice(list(quirks.AROUND_VALIDATION)),
    }
    with ts.track(model, optimizer := sgd(model), register="m", **offline) as run:
        seen = train(run, model, optimizer, **loop)
    assert run.result.note is None, loop
    np.testing.assert_allclose(predict(run, X.numpy()), seen, atol=1e-5, err_msg=str(loop))
    assert_answers(model, seen)


@pytest.mark.parametrize("around", ["plain", "copied average"])
@pytest.mark.parametrize("quirk", quirks.AT_EACH_EPOCH)
def test_the_best_is_restored_without_register(offline, quirk, around):
    model = Quirky("normed")
    with ts.track(model, optimizer := sgd(model), **offline) as run:
        seen = train(run, model, optimizer, best=1, quirks=[quirk], around=around)
    assert model.cache is None
    assert_answers(model, seen)
    assert_answers(ts.load_weights(Quirky("normed"), run.result), seen)


@pytest.mark.parametrize("register", [None, "m"])
def test_a_resume_that_finds_no_new_best_restores_the_attributes(offline, register):
    def attempt(**more):
        model = Quirky()
        names = ["number", "string", "array", "dict", "cache", "prune"]
        options = {"resume": "key", "register": register, **offline}
        with ts.track(model, optimizer := sgd(model), **options) as run:
            train(run, model, optimizer, best=1, quirks=names, **more)
        return model, run

    with pytest.raises(RuntimeError, match="crash") as crash:
        attempt(crash_at=2)
    model, run = attempt()
    assert_answers(model, seen := crash.value.args[1])
    if register:
        np.testing.assert_allclose(predict(run, X.numpy()), seen, atol=1e-5)


def test_a_large_model_is_copied_again_only_if_it_is_swapped(offline, monkeypatch):
    monkeypatch.setattr(swapped, "_ALWAYS_COPIED_BYTES", 0)
    copies, original = [], swapped._changing_state
    monkeypatch.setattr(swapped, "_changing_state", lambda m: copies.append(1) or original(m))
    for around, count in [("plain", 1), ("copied average", 5)]:
        with ts.track(model := Quirky(), **offline) as run:
            seen = train(run, model, sgd(model), best=2, around=around)
        assert_answers(model, seen)
        assert len(copies) == count


def test_two_sets_of_weights_in_one_validation_keep_those_at_the_check(offline, caplog):
    with ts.track(model := Quirky().eval(), register="m", **offline) as run, torch.no_grad():
        raw = model(X)
        with quirks.halved(model, "copy"):
            model(X)
        run.check(val_loss=1)
    assert "more than one set of weights" in caplog.text
    np.testing.assert_allclose(predict(run, X.numpy()), raw, atol=1e-6)


def test_weights_that_are_validated_through_functional_call_are_kept(offline):
    model = Quirky().eval()
    average = {name: each.detach() / 2 for name, each in model.named_parameters()}
    with ts.track(model, register="m", **offline) as run:
        seen = torch.func.functional_call(model, average, X)
        run.check(val_loss=1)
    assert_answers(model, seen)
    np.testing.assert_allclose(predict(run, X.numpy()), seen, atol=1e-6)


def test_swapped_weights_are_kept_although_validation_calls_forward(offline):
    with ts.track(model := Quirky().eval(), **offline) as run:
        with quirks.halved(model, "copy"), torch.no_grad():
            seen = model.forward(X)
        run.check(val_loss=1)
    assert_answers(model, seen)


@pytest.mark.parametrize("around", ["plain", "copied average"])
@pytest.mark.parametrize("tracks_wrapper", [False, True])
def test_weights_swapped_for_compiled_code_are_kept_or_refused(offline, tracks_wrapper, around):
    model = quirks.body("normed")
    compiled = torch.compile(model, backend="eager")
    with ts.track(compiled if tracks_wrapper else model, register="m", **offline) as run:
        seen = train(run, compiled, sgd(model), best=1, around=around)
    if tracks_wrapper or around == "plain":
        np.testing.assert_allclose(predict(run, X.numpy()), seen, atol=1e-5)
    else:
        assert "Track the compiled model" in run.result.note and not package_of(run).exists()


class Caching(nn.Linear):
    """Each way to cache a function of the weights in eval mode. Only training clears them."""

    def __init__(self):
        super().__init__(4, 3)
        self.by_rows, self.large = {}, None
        self.register_buffer("unsaved", None, persistent=False)

    @functools.cached_property
    def total(self):
        return self.weight.detach().sum()

    def forward(self, x):
        if self.training:
            self.by_rows, self.large, self.unsaved = {}, None, None
            vars(self).pop("total", None)
            return super().forward(x)
        if self.large is None:
            self.large, self.unsaved = self.bias.detach().repeat(30_000), self.bias.detach() * 2
        by_rows = self.by_rows.setdefault(len(x), self.bias.detach() * 3)
        return super().forward(x) + self.large[:3] + self.unsaved + by_rows + self.total


@pytest.mark.parametrize("crash_at", [None, 2])
def test_every_kind_of_cache_is_cleared_also_after_a_resume(offline, crash_at):
    def attempt(**more):
        with ts.track(model := Caching(), optimizer := sgd(model), resume="k", **offline) as run:
            return model, train(run, model, optimizer, best=1, **more)

    try:
        model, seen = attempt(crash_at=crash_at)
    except RuntimeError as crash:
        model, seen = attempt()[0], crash.args[1]
    assert (model.by_rows, model.large, model.unsaved) == ({}, None, None)
    assert_answers(model, seen)


def test_a_model_that_is_left_in_eval_mode_trains_and_is_restored(offline):
    model = Quirky().eval()
    with ts.track(model, optimizer := sgd(model), register="m", **offline) as run:
        seen = train(run, model, optimizer, best=1, around="copied average", training=False)
    np.testing.assert_allclose(predict(run, X.numpy()), seen, atol=1e-6)


def test_a_method_called_train_that_is_no_switch_is_not_called(offline):
    class SelfTraining(nn.Linear):
        def train(self, loader):
            raise AssertionError

    with ts.track(SelfTraining(4, 3), **offline) as run:
        run.check(val_loss=1)
    assert run.result.reason == "completed"


def test_a_call_before_unseen_training_is_not_taken_for_validation(offline):
    model = Quirky().eval()
    with ts.track(model, **offline) as run:
        with torch.no_grad():
            model(X)
        model.forward(X).sum().backward()
        sgd(model).step()
        trained = model.forward(X).detach()
        run.check(val_loss=1)
    assert_answers(model, trained)


def nudge(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1)


def assert_kept(run, model, expected):
    assert_answers(model, expected)
    np.testing.assert_allclose(predict(run, X.numpy()), expected, atol=1e-6)


def test_validation_through_forward_outweighs_an_earlier_call_on_other_weights(offline):
    with ts.track(model := Quirky(), register="m", **offline) as run:
        model(X).sum().backward()
        with torch.no_grad():
            model.eval()(X)
            nudge(model)
            seen = model.forward(X)
        run.check(val_loss=1)
    assert_kept(run, model, seen)


@pytest.mark.parametrize("best", [0, 1, 2])
def test_an_update_without_gradients_is_not_taken_for_a_swap(offline, caplog, best):
    model, scored = Quirky().eval(), Quirky().eval()
    with ts.track(model, register="m", **offline) as run, torch.no_grad():
        for epoch in run.epochs(3):
            if epoch != 1:
                model(X)  # Such as a sample to look at.
            nudge(scored)
            model.load_state_dict(scored.state_dict())
            if run.check(val_loss=abs(epoch - best)).is_best:
                seen = scored(X)
    assert "call run.check before changing the weights" in caplog.text
    assert_kept(run, model, seen)


def test_the_last_candidate_of_a_gradient_free_search_is_not_kept(offline):
    with ts.track(model := Quirky().eval(), register="m", **offline) as run, torch.no_grad():
        for _ in range(5):
            with quirks.halved(model, "copy"):
                model(X)
            nudge(model)
        run.check(val_loss=1)
        updated = model(X)
    assert_kept(run, model, updated)


def test_a_mean_teacher_is_not_warned_about(offline, caplog):
    with ts.track(teacher := Quirky().eval(), **offline) as run, torch.no_grad():
        for _ in range(5):
            teacher(X)
            nudge(teacher)
        seen = teacher(X)
        run.check(val_loss=1)
    assert not caplog.text
    assert_answers(teacher, seen)


def test_a_call_before_unseen_training_is_served_if_there_is_no_other(offline):
    with ts.track(model := Quirky().eval(), register="m", **offline) as run:
        model(X)
        model.forward(X).sum().backward()
        sgd(model).step()
        seen = model.forward(X).detach()
        run.check(val_loss=1)
    assert_kept(run, model, seen)


def test_an_attribute_that_was_set_before_the_check_is_served_as_validated_after_a_resume(offline):
    def attempt(losses):
        with ts.track(model := Quirky().eval(), register="m", resume="key", **offline) as run:
            for epoch in run.epochs(3):
                seen.append(model(X).detach())
                model.temperature /= 2
                run.check(val_loss=losses[epoch])
        return run, model

    seen = []
    with pytest.raises(IndexError):
        attempt([1, 2])
    assert_kept(*attempt([1, 2, 3]), seen[0])


def test_an_attribute_that_is_set_between_validation_and_check_is_served_as_validated(offline):
    with ts.track(model := Quirky().eval(), register="m", **offline) as run:
        seen = model(X).detach()
        model.temperature = 0.5
        run.check(val_loss=1)
    np.testing.assert_allclose(predict(run, X.numpy()), seen, atol=1e-6)
    assert_answers(model, seen)


def test_the_scripts_notes_on_the_model_stay(offline):
    model = Quirky()
    model.history = []
    with ts.track(model, **offline) as run:
        for loss in (1.0, 2.0):
            model.history.append(loss)
            run.check(val_loss=loss)
        model.test_loss = 3.0
    assert (model.history, model.test_loss) == ([1.0, 2.0], 3.0)


def test_secrets_and_batches_stay_out_of_the_best_weights(offline):
    with ts.track(model := Quirky(), **offline) as run:
        model.api_key, model.batch, model.temperature = "s3cr3t-value", X.clone(), 0.25
        model.eval()(X)
        run.check(val_loss=1)
    loaded = ts.load_weights(Quirky(), run.result)
    assert loaded.temperature == 0.25
    assert not hasattr(loaded, "api_key") and not hasattr(loaded, "batch")


@pytest.mark.parametrize("sampling", [False, True])
@pytest.mark.parametrize("call", ["model", "forward"])
def test_a_changed_global_is_refused_with_the_difference(offline, monkeypatch, call, sampling):
    model = Custom(lambda m, x: m.linear(x) * GLOBAL["gain"] + sampling * torch.randn(3)).eval()
    register = ts.Register("m", example=X if call == "forward" else None)
    with ts.track(model, register=register, **offline) as run:
        (model if call == "model" else model.forward)(X)
        run.check(val_loss=1)
        monkeypatch.setitem(GLOBAL, "gain", 1.05)
    assert "differs by up to 0." in run.result.note and "ts.register_model" in run.result.note
    assert not package_of(run).exists()


def test_packaging_is_rehearsed_once_and_leaves_training_alone(offline, monkeypatch, caplog):
    def final_loss(**options):
        torch.manual_seed(0)
        model = Custom(lambda m, x: m.linear(x) if x.sum() > 0 else -m.linear(x))
        with ts.track(model, **options, **offline) as run:
            seen = train(run, model, sgd(model), best=3)
            assert caplog.text.count("rehearsal") == len(options)
        return seen

    monkeypatch.setattr(registration, "REHEARSE_AFTER_SECONDS", 0)
    assert torch.equal(final_loss(), final_loss(register=ts.Register("m", format="pt2")))
    assert "branches on the values" in caplog.text


def by_task(model, x, task="a", split=None):
    return model.linear(x) * (1 if task == "a" else 2)


def test_a_task_that_differs_is_asked_about_at_the_first_check(offline, caplog):
    model = Custom(by_task).eval()

    def attempt(register):
        with ts.track(model, register=register, **offline) as run:
            model(X), model(X, task="b")
            run.check(val_loss=1)
            assert ("more than one value of 'task'" in caplog.text) == (register == "m")
        caplog.clear()
        return run

    assert "example={'x': ..., 'task': <the value>}" in attempt("m").result.note
    run = attempt(ts.Register("m", example={"x": X, "task": "b"}))
    assert run.result.served_call == "Custom(x=x, task='b')"
    np.testing.assert_allclose(predict(run, {"x": X.numpy()}), model(X, task="b").detach(), 1e-5)


def test_an_argument_that_differs_to_no_effect_is_fixed(offline, caplog):
    with ts.track(model := Custom(by_task).eval(), register="m", **offline) as run:
        model(X, split="dev"), model(X, split="test")
        run.check(val_loss=1)
    assert run.result.served_call == "Custom(x, split='dev')" and not caplog.text


def test_a_secret_argument_is_not_packaged(offline):
    model = Custom(lambda m, x, api_key: m.linear(x))
    run, _ = validate(model, offline, X, api_key="s3cr3t-value")
    assert run.result.served_call == "Custom(x, api_key='***')"
    assert b"s3cr3t" not in contents(package_of(run).parent)


def test_labels_that_condition_stay_although_a_loss_goes_with_them(offline):
    def step(model, x, labels=None):
        if labels is None:
            return {"out": model.linear(x)}
        return {"out": (out := model.linear(x) + labels[:, None]), "loss": out.mean()}

    run, _ = validate(Custom(step), offline, X, labels=torch.arange(10) // 5)
    assert list(signature(package_of(run))) == ["x", "labels"]


def test_a_padded_encoder_is_right_on_rows_that_the_witness_did_not_have(offline):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(20, 8)
            layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
            self.layers = nn.TransformerEncoder(layer, 1)

        def forward(self, ids):
            return self.layers(self.embed(ids), src_key_padding_mask=ids == 0).mean(1)

    model, ids = Encoder(), torch.randint(1, 20, (8, 6))
    run, _ = validate(model, offline, ids)
    ids[4:, 2:] = 0
    with torch.no_grad():
        np.testing.assert_allclose(predict(run, ids.numpy()), model(ids), atol=1e-5)


def test_a_graph_is_compared_on_every_row(offline):
    model = Custom(lambda m, x: m.linear(x) + (x[:, :1] > 99) * torch.compiler.is_exporting())
    rows = torch.cat([X, X + 200])
    run, _ = validate(model, offline, rows, register=ts.Register("m", format="pt2"))
    assert "x of shape (20, 4)" in run.result.note and "by up to 1" in run.result.note


def test_a_model_that_differentiates_in_forward_is_served(offline):
    def forces(model, x):
        return torch.autograd.grad(model.linear(x.requires_grad_()).tanh().sum(), x)[0]

    with ts.track(model := Custom(forces).eval(), register="m", **offline) as run:
        seen = model(X.clone())
        run.check(val_loss=1)
    np.testing.assert_allclose(predict(run, X.numpy()), seen, atol=1e-6)


def test_the_length_of_a_list_of_inputs_is_not_fixed_in_silence(offline):
    model = Custom(lambda m, x: [m.linear(each) for each in x])
    run, _ = validate(model, offline, [X, X[:2]])
    assert "exactly 2 items of the list 'x'" in run.result.note and package_of(run).exists()


def remembering(model, x):
    model.memory = model.linear(x).mean(0) + getattr(model, "memory", 0)
    return model.linear(x) + model.memory


HARMLESS = {
    "sampling": lambda m, x: m.linear(x) + torch.randn(x.shape[0], 3),
    "stateful": remembering,
    "calls itself": lambda m, x, flip=True: m(-x, flip=False) if flip else m.linear(x),
    "writes to its input": lambda m, x: m.linear(x.add_(1)),
    "argmax": lambda m, x: m.linear(x).argmax(1),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", HARMLESS)
def test_there_is_no_false_alarm(offline, kind, autocast):
    with ts.track(model := Custom(HARMLESS[kind]).eval(), register="m", **offline) as run:
        for loss in (2, 1, 3):
            with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
                model(X.clone()), model(X.clone())
            run.check(val_loss=loss)
    assert package_of(run).exists(), run.result.note


def test_the_witness_of_a_large_output_is_bounded_and_covers_every_row_and_column():
    output = torch.arange(4096 * 1024).view(4096, 1024)
    [(shape, values)] = witness.sample_outputs(output).values()
    assert shape == (4096, 1024) and len(values) <= 2**18
    assert len((values // 1024).unique()) == 4096 and len((values % 1024).unique()) == 1024


TABLE = torch.randn(500, 4)
ARRAY = TABLE.numpy()
NORMALISED = {
    "tensor": lambda m, x: m.linear((x - TABLE.mean(0)) / torch.std(TABLE[:, :1])),
    "array": lambda m, x: m.linear(x - torch.from_numpy(ARRAY.mean(0))),
}


@pytest.mark.parametrize("kind", NORMALISED)
def test_training_rows_are_folded_into_their_statistic_or_refused(offline, kind):
    run, seen = validate(Custom(NORMALISED[kind]), offline, X)
    assert not holds(package_of(run), TABLE)
    np.testing.assert_allclose(predict(run, X.numpy()), seen, atol=1e-6)
    run, _ = validate(Custom(NORMALISED[kind]), offline, X, register=ts.Register("m", None, "code"))
    assert "register_buffer" in run.result.note and not package_of(run).exists()


def on_gpu(model, x, device):
    return model.linear(x.to(device)) + torch.zeros(3).cuda() + torch.ones(3, device=0)


@pytest.mark.parametrize("format", ["pt2", "code"])
def test_devices_that_forward_names_in_any_way_become_the_cpu(offline, format):
    model = Custom(lambda m, x: on_gpu(m, x.to(m.rank), m.settings["device"]))
    model.rank, model.settings = 0, {"device": "cuda:1"}
    with ts.track(model, register=ts.Register("m", X, format), **offline) as run:
        run.check(val_loss=1)
    np.testing.assert_allclose(predict(run, X.numpy()), model.linear(X).detach() + 1, atol=1e-6)


def test_changed_keys_are_told_at_the_next_check_and_the_best_comes_back(offline, caplog):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3)).eval()
    model.register_buffer("bank", torch.ones(1))
    with ts.track(model, register="m", **offline) as run:
        seen = model(X).detach()
        run.check(val_loss=1)
        nn.utils.parametrizations.weight_norm(model[0])
        nn.utils.spectral_norm(model[1])
        model.append(nn.Linear(3, 1))
        model.bank = torch.zeros(2)
        for loss in (2, 3):
            run.check(val_loss=loss)
            assert caplog.text.count("has changed since its best check") == 1
    assert run.result.reason == "completed" and model.bank.tolist() == [1]
    assert_answers(model, seen)
    np.testing.assert_allclose(predict(run, X.numpy()), seen, atol=1e-6)


def test_weights_that_no_longer_fit_after_a_resume_are_still_delivered(offline, caplog):
    def attempt(model, losses):
        with ts.track(model, resume="key", register=ts.Register("m", X), **offline) as run:
            for epoch in run.epochs(3):
                run.check(val_loss=losses[epoch])
                if epoch == 0:
                    model.append(nn.Linear(3, 3))
        return run

    with pytest.raises(IndexError):
        attempt(nn.Sequential(nn.Linear(4, 3)), [1, 2])
    run = attempt(nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3)), [1, 2, 3])
    assert (run.result.reason, run.result.best_epoch) == ("completed", 0)
    assert "keeps its last weights" in caplog.text and "register_model" in run.result.note


def test_a_schedule_free_optimizer_does_not_move_the_restored_weights(offline):
    class ScheduleFree(torch.optim.SGD):
        training = True

        def eval(self):
            if self.training:
                self.param_groups[0]["params"][0].data.add_(1)
            self.training = False

    model = Quirky().eval()
    with ts.track(model, optimizer := ScheduleFree(model.parameters()), **offline) as run:
        seen = model(X).detach()
        run.check(val_loss=1)
    optimizer.eval()
    assert_answers(model, seen)


def test_a_tracked_model_can_be_scripted_and_a_scripted_one_tracked(offline):
    with ts.track(model := nn.Linear(4, 3), **offline) as run:
        scripted = torch.jit.script(model)
    with ts.track(scripted, **offline) as run:
        scripted.eval()(X)
        run.check(val_loss=1)
    assert run.result.best_value == 1 and torch.equal(scripted(X), model(X))


def test_asking_the_live_model_as_on_a_gpu_leaves_it_and_the_random_state_alone():
    model = Custom(lambda m, x: remembering(m, x) + torch.randn(3)).eval()
    watched = Watched(model, ts.Register("m"))
    with torch.no_grad():
        model(X)
    watched.close()
    _, seen = watched.registration.evidence()
    memory, random_state = model.train().memory, torch.get_rng_state()
    package._ask_on_own_device(model, seen)
    assert model.training and model.memory is memory and torch.get_rng_state().equal(random_state)
    model.linear.bias.data.add_(0.1)
    with pytest.raises(ts.TrackstopError, match=r"differs by up to 0\.2"):
        package._ask_on_own_device(model, seen)
