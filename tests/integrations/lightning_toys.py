"""A LightningModule whose validation loss is scripted, and a quiet trainer for it."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class Scripted(L.LightningModule):
    """Logs the next of `curve` at each validation, and notes its weights then in `scored`."""

    def __init__(self, curve, hook=None, **hparams):
        super().__init__()
        self.save_hyperparameters(hparams)
        self.net = nn.Linear(3, 1)
        self.curve, self.hook, self.scored = list(curve), hook, []

    def training_step(self, batch):
        if self.hook:
            self.hook(self)
        loss = self.net(batch).square().mean()
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.net(batch)
        self.log("val_acc", 0.5)

    def on_validation_epoch_end(self):
        if self.trainer.sanity_checking or self.trainer.state.fn != "fit":
            self.log("val_loss", 0.001)
        else:
            self.score()

    def score(self):
        self.log("val_loss", self.curve.pop(0))
        self.scored.append(self.net.weight.detach().clone())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Doubling(Scripted):
    """Has a forward, which its steps never call."""

    def forward(self, x):
        return 2 * self.net(x)


def loader():
    return DataLoader(torch.arange(24.0).reshape(8, 3) / 24, batch_size=2)


def trainer(*callbacks, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": any("Checkpoint" in type(each).__name__ for each in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "log_every_n_steps": 2,
        "max_epochs": 10,
        "accelerator": "cpu",
    }
    return L.Trainer(callbacks=list(callbacks), **quiet | options)


def fit(module, *callbacks, ckpt_path=None, **options):
    fitted = trainer(*callbacks, **options)
    fitted.fit(module, loader(), loader(), ckpt_path=ckpt_path)
    return fitted
