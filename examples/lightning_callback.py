"""Train a LightningModule on digits, stop it early, and load the registered best model.

python examples/lightning_callback.py
"""

import argparse

import lightning as L
import mlflow
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

import trackstop as ts
from trackstop.integrations.lightning import TrackstopCallback


class Classifier(L.LightningModule):
    def __init__(self, hidden=64, lr=0.03):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))

    def forward(self, pixels):
        return self.net(pixels)

    def training_step(self, batch):
        loss = cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="digits-lightning", help="of the experiment and model")
    parser.add_argument("--epochs", type=int, default=100)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    train, validation, test = random_split(digits, [0.6, 0.2, 0.2])

    callback = TrackstopCallback(
        experiment=args.name,
        stop=ts.EarlyStopping(patience=7),
        decay=ts.ExponentialDecay(0.95),
        register=args.name,
    )
    trainer = L.Trainer(
        max_epochs=args.epochs,
        callbacks=[callback],
        logger=False,
        log_every_n_steps=5,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), DataLoader(train, 64, shuffle=True), DataLoader(validation, 512))

    best = mlflow.pyfunc.load_model(callback.result.model_uri)
    x, y = test[:]
    print(f"Test accuracy: {(best.predict(x.numpy()).argmax(1) == y.numpy()).mean():.1%}")


if __name__ == "__main__":
    main()
