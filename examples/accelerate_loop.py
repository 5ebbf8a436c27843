"""A loop prepared by Accelerate, on one process or many.

python examples/accelerate_loop.py
torchrun --nproc-per-node 2 examples/accelerate_loop.py --cpu
"""

import argparse

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import trackstop as ts

parser = argparse.ArgumentParser(description="Train on digits with Accelerate.")
parser.add_argument("--epochs", type=int, default=60)
parser.add_argument("--cpu", action="store_true", help="use CPU processes, with gloo")
args = parser.parse_args()

accelerator = Accelerator(cpu=args.cpu)
torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
loader = DataLoader(TensorDataset(x[:1400], y[:1400]), batch_size=32, shuffle=True)
# Each rank validates its own share, and the shares differ in size.
mine = slice(1400 + accelerator.process_index, None, accelerator.num_processes)
x_valid, y_valid = x[mine].to(accelerator.device), y[mine].to(accelerator.device)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

with ts.track(
    model,
    optimizer,
    experiment="digits-accelerate",
    params=args,
    stop=ts.EarlyStopping(patience=5),
    decay=ts.ExponentialDecay(0.95),
    register="digits-accelerate",
) as run:
    for _ in run.epochs(args.epochs):
        model.train()
        for inputs, targets in loader:
            loss = cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            run.log(train_loss=loss)
        model.eval()
        with torch.no_grad():
            val_loss = cross_entropy(model(x_valid), y_valid)
        run.check(val_loss=ts.Weighted(val_loss, len(y_valid)))

accelerator.print(f"{run.result.model_uri}: validation loss {run.result.best_value:.3f}")
accelerator.end_training()
