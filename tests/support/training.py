"""A real training in which every source of state matters, and which can be cut short anywhere."""

import random

import numpy as np
import torch
from support.scripted import small_model
from torch.utils.data import DataLoader, TensorDataset

import trackstop as ts


def train(at=lambda epoch, moment: None, epochs=8, **options):
    """Train from fixed seeds, calling `at` in the middle of each epoch and after its check."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    x, y = torch.randn(32, 3), torch.randn(32, 2)
    model, noise = small_model(), np.random.default_rng(0)
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
    decay = [ts.LinearWarmup(10), ts.PlateauDecay(0.5, patience=1, cooldown=1)]
    decay.append(torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 6], 0.5))
    state = {"average": average, "noise": noise}
    options = {"stop": ts.EarlyStopping(20), "progress": False, **options}
    with ts.track(model, optimizer, decay=decay, state=state, **options) as run:
        run.model, run.average, run.trained = model, average, []
        torch.rand(3)
        for epoch in run.epochs(epochs):
            model.train()
            run.trained.append(epoch)
            for step, (inputs, targets) in enumerate(DataLoader(TensorDataset(x, y), 8, True)):
                jitter = random.random() + np.random.rand() + noise.random()
                loss = (model(inputs + jitter) - targets).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                average.update_parameters(model)
                run.log(train_loss=loss)
                if step == 1:
                    at(epoch, "middle")
            run.check(val_loss=(model.eval()(x) - y).square().mean())
            at(epoch, "checked")
    return run
