"""The training that every contender does: ten epochs of a small classifier."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

EPOCHS, PATIENCE = 10, 7
torch.manual_seed(0)
X = torch.randn(1500, 64)
Y = X[:, :10].argmax(1)
BATCHES = list(zip(X[:1200].split(100), Y[:1200].split(100), strict=True))
VALID = X[1200:], Y[1200:]


def build():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    return model, torch.optim.Adam(model.parameters(), lr=1e-2)


def epoch(model, optimizer):
    """Return the last training loss, and the validation loss."""
    model.train()
    for x, y in BATCHES:
        loss = cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        return loss.item(), cross_entropy(model.eval()(VALID[0]), VALID[1]).item()


if __name__ == "__main__":
    trainee = build()
    for _ in range(EPOCHS):
        epoch(*trainee)
