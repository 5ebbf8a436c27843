"""Both callbacks validate the average, keep it, and carry it in their framework's checkpoints."""

import shutil

import pytest
import torch
from integrations import lightning_toys, transformers_toys
from integrations.lightning_toys import Scripted, fit
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from safetensors.torch import load_file
from support.scripted import warnings_in

import trackstop as ts
from trackstop.integrations import lightning, transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
CURVE = [1.0, 0.9, 0.5, 0.7]
EMA = ts.Average(0.7)


class CrashError(Exception):
    pass


def ema_at_checks(optimizer_steps):
    """The average after every fourth of these weights."""
    averages = [optimizer_steps[0]]
    for weight in optimizer_steps[1:]:
        averages.append(0.7 * averages[-1] + 0.3 * weight)
    return averages[3::4]


class Recording(Scripted):
    def __init__(self, curve):
        torch.manual_seed(0)
        super().__init__(curve)
        self.stepped = []

    def on_train_batch_end(self, *_):
        self.stepped.append(self.net.weight.detach().clone())

    def score(self):
        if isinstance(self.curve[0], Exception):
            raise self.curve[0]
        super().score()


class LogsLate(Recording):
    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.scored.append(self.net.weight.detach().clone())

    def on_train_epoch_end(self):
        self.log("val_loss", self.curve.pop(0))


@pytest.mark.parametrize("kind", [Recording, LogsLate])
def test_lightning_validates_and_keeps_the_average_and_resumes_with_it(tmp_path, offline, kind):
    plain, module = kind(CURVE), kind(CURVE)
    fit(plain, max_epochs=4)
    callback = lightning.TrackstopCallback(average=EMA, **offline)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(module, callback, saver, max_epochs=4)
    torch.testing.assert_close(module.stepped, plain.stepped, rtol=0, atol=0)
    torch.testing.assert_close(module.scored, ema_at_checks(plain.stepped))
    assert torch.equal(module.net.weight, module.scored[2])
    saved = torch.load(tmp_path / "epoch=1.ckpt")
    assert torch.equal(saved["state_dict"]["net.weight"], module.scored[1])

    resumed, callback = kind(CURVE[2:]), lightning.TrackstopCallback(average=EMA, **offline)
    fit(resumed, callback, max_epochs=4, ckpt_path=tmp_path / "epoch=1.ckpt")
    torch.testing.assert_close(resumed.scored, module.scored[2:], rtol=0, atol=0)


@pytest.mark.parametrize("weights_only", [False, True])
def test_lightnings_best_checkpoint_is_the_validated_average(tmp_path, offline, weights_only):
    module, callback = Recording(CURVE), lightning.TrackstopCallback(average=EMA, **offline)
    saver = ModelCheckpoint(tmp_path, monitor="val_loss", save_weights_only=weights_only)
    fit(module, callback, saver, max_epochs=4)
    saved = torch.load(saver.best_model_path)["state_dict"]
    assert torch.equal(saved["net.weight"], module.scored[2])


def test_a_checkpoint_in_the_middle_of_a_step_leaves_the_weights_alone(tmp_path, offline):
    class SavesBeforeBackward(Recording):
        def on_before_backward(self, loss):
            writes = self.net.weight._version
            self.trainer.save_checkpoint(tmp_path / "requeued.ckpt")
            assert self.net.weight._version == writes

    module = SavesBeforeBackward(CURVE)
    fit(module, lightning.TrackstopCallback(average=EMA, **offline), max_epochs=1)
    saved = torch.load(tmp_path / "requeued.ckpt")["state_dict"]
    assert torch.equal(saved["net.weight"], module.stepped[2])


def test_a_search_for_the_rate_in_mid_run_leaves_training_and_the_average(tmp_path, offline):
    class Finder(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2 and self.optimal_lr is None:
                stepped = list(module.stepped)
                self.lr_find(trainer, module)
                module.stepped = stepped

    def trained(*callbacks):
        module, finder = Recording(CURVE * 2), Finder(num_training_steps=3, update_attr=False)
        fit(module, finder, *callbacks, max_epochs=4, default_root_dir=tmp_path)
        return module

    plain, module = trained(), trained(lightning.TrackstopCallback(average=EMA, **offline))
    torch.testing.assert_close(module.stepped, plain.stepped, rtol=0, atol=0)
    torch.testing.assert_close(module.scored[:3], ema_at_checks(plain.stepped)[:3])


def test_lightning_gets_the_training_weights_back_when_validation_raises(offline):
    module, callback = (
        Recording([CrashError()]),
        lightning.TrackstopCallback(average=EMA, **offline),
    )
    with pytest.raises(CrashError):
        fit(module, callback)
    assert torch.equal(module.net.weight, module.stepped[-1])
    average = callback.state_dict()["average"]["tensors"]["net.weight"]
    torch.testing.assert_close([average], ema_at_checks(module.stepped))


def test_a_callback_that_could_never_validate_the_average_is_refused(tmp_path, offline):
    with pytest.raises(ValueError, match=r"pass ts.Average\(\)"):
        lightning.TrackstopCallback(average=True)
    trainer = lightning_toys.trainer(lightning.TrackstopCallback(average=EMA, **offline))
    with pytest.raises(ValueError, match="has no validation"):
        trainer.fit(Recording(CURVE), lightning_toys.loader())
    callback = transformers.TrackstopCallback(average=EMA, **offline)
    with pytest.raises(ValueError, match="so that there are checks"):
        transformers_toys.trainer(tmp_path, CURVE, callback, eval_strategy="no").train()


def built(folder, curve, offline=None, **arguments):
    """A Trainer that notes the weights after each step; with `offline`, it is tracked."""

    class Recorder(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            trainer.stepped.append(model.linear.weight.detach().clone())

    torch.manual_seed(0)
    callbacks = [transformers.TrackstopCallback(average=EMA, **offline)] if offline else []
    arguments |= {"num_train_epochs": 4}
    trainer = transformers_toys.trainer(folder, curve, Recorder(), *callbacks, **arguments)
    trainer.stepped = []
    return trainer


def test_transformers_validates_and_keeps_the_average_and_resumes_with_it(
    tmp_path, offline, caplog
):
    plain = built(tmp_path / "plain", CURVE)
    plain.train()
    saving = {"save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = built(tmp_path / "first", CURVE, offline, **saving)
    trainer.train()
    torch.testing.assert_close(trainer.stepped, plain.stepped, rtol=0, atol=0)
    torch.testing.assert_close(trainer.scored, ema_at_checks(plain.stepped))
    assert torch.equal(trainer.model.linear.weight, trainer.scored[2])
    moved = shutil.move(tmp_path / "first" / "checkpoint-8", tmp_path / "moved")
    assert torch.equal(load_file(moved / "model.safetensors")["linear.weight"], trainer.scored[1])

    resumed = built(tmp_path / "second", CURVE[2:], offline)
    resumed.train(resume_from_checkpoint=str(moved))
    torch.testing.assert_close(resumed.scored, trainer.scored[2:], rtol=0, atol=0)
    assert warnings_in(caplog) == []

    (moved / "trackstop_average.pt").unlink()
    resumed = built(tmp_path / "third", CURVE[2:], offline)
    resumed.train(resume_from_checkpoint=str(moved))
    torch.testing.assert_close(resumed.scored, ema_at_checks(resumed.stepped))
    assert "the average starts anew" in warnings_in(caplog)[0]


def test_a_trainer_that_saves_only_the_model_saves_the_validated_average(tmp_path, offline):
    trainer = built(tmp_path, CURVE, offline, save_strategy="epoch", save_only_model=True)
    trainer.train()
    saved = load_file(tmp_path / "checkpoint-12" / "model.safetensors")
    assert torch.equal(saved["linear.weight"], trainer.scored[2])
    assert not list(tmp_path.glob("*/trackstop_average.pt"))


def test_transformers_gets_the_training_weights_back_when_evaluation_raises(tmp_path, offline):
    trainer = built(tmp_path, [CrashError()], offline)
    with pytest.raises(CrashError):
        trainer.train()
    assert torch.equal(trainer.model.linear.weight, trainer.stepped[-1])
