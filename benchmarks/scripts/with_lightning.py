"""Lightning's stopper, checkpointer and logger. Usage: [register]."""

import sys

import lightning
import mlflow
import task
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger
from torch.nn.functional import cross_entropy


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.optimizer = task.build()

    def training_step(self, batch):
        loss = cross_entropy(self.model(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", cross_entropy(self.model(batch[0]), batch[1]))

    def configure_optimizers(self):
        return self.optimizer


register = sys.argv[1:] == ["register"]
logger = MLFlowLogger("race", tracking_uri="sqlite:///mlflow.db", log_model=not register)
checkpoint, module = ModelCheckpoint(monitor="val_loss"), Module()
callbacks = [EarlyStopping("val_loss", patience=task.PATIENCE), checkpoint]
trainer = lightning.Trainer(
    max_epochs=task.EPOCHS, logger=logger, callbacks=callbacks, enable_progress_bar=False
)
loaders = [
    torch.utils.data.DataLoader(data, batch_size=None) for data in (task.BATCHES, [task.VALID])
]
trainer.fit(module, *loaders)
if register:  # The logger uploads a checkpoint, which MLflow can neither load nor serve.
    module.load_state_dict(torch.load(checkpoint.best_model_path)["state_dict"])
    with mlflow.start_run(logger.run_id):
        example = task.X[:2].numpy()
        mlflow.pytorch.log_model(
            module.model.eval(), name="model", input_example=example, registered_model_name="race"
        )
