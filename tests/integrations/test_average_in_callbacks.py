"""Both callbacks validate the average, keep it, and carry it in their framework's checkpoints."""

import shutil

import pytest
import torch
from integrations import lightning_toys, transformers_toys
from integrations.lightning_toys import Scripted, fit
from lightning.pytorch.callbacks import ModelCheckpoint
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
    assert torch.equal(saved["state_dict"]["net.weight"], plain.stepped[7])

    resumed, callback = kind(CURVE[2:]), lightning.TrackstopCallback(average=EMA, **offline)
    fit(resumed, callback, max_epochs=4, ckpt_path=tmp_path / "epoch=1.ckpt")
    torch.testing.assert_close(resumed.scored, module.scored[2:], rtol=0, atol=0)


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
    assert torch.equal(load_file(moved / "model.safetensors")["linear.weight"], plain.stepped[7])

    resumed = built(tmp_path / "second", CURVE[2:], offline)
    resumed.train(resume_from_checkpoint=str(moved))
    torch.testing.assert_close(resumed.scored, trainer.scored[2:], rtol=0, atol=0)
    assert warnings_in(caplog) == []

    (moved / "trackstop_average.pt").unlink()
    resumed = built(tmp_path / "third", CURVE[2:], offline)
    resumed.train(resume_from_checkpoint=str(moved))
    torch.testing.assert_close(resumed.scored, ema_at_checks(plain.stepped[8:]))
    assert "the average starts anew" in warnings_in(caplog)[0]


def test_transformers_gets_the_training_weights_back_when_evaluation_raises(tmp_path, offline):
    trainer = built(tmp_path, [CrashError()], offline)
    with pytest.raises(CrashError):
        trainer.train()
    assert torch.equal(trainer.model.linear.weight, trainer.stepped[-1])
