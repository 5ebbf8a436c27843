"""Train three networks on digits, stop each early, promote the best and load it back.

Run it with `python examples/quickstart.py`, then look at the runs with `trackstop ui`.
"""

import mlflow
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

import trackstop as ts

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
train, validation, test = random_split(digits, [0.6, 0.2, 0.2])
loader = DataLoader(train, batch_size=64, shuffle=True)


@torch.no_grad()
def evaluate(model):
    model.eval()
    x, y = validation[:]
    return cross_entropy(model(x), y)


for hidden in (16, 64, 256):
    model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    with ts.track(
        model,
        optimizer,
        experiment="digits",
        name=f"hidden-{hidden}",
        params={"hidden": hidden},
        stop=ts.EarlyStopping(patience=7),
        decay=ts.ExponentialDecay(0.95),
        register="digits-mlp",
    ) as run:
        for _epoch in run.epochs(100):  # Ends when the rule says stop.
            model.train()
            for x, y in loader:
                optimizer.zero_grad()
                loss = cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                run.log(train_loss=loss)
            run.check(val_loss=evaluate(model))
    # Here the model holds its best weights, and run.result says what happened.

print(ts.compare("digits")[["name", "best_value", "best_epoch", "reason", "version"]])
print(ts.promote("digits-mlp").reason)

champion = mlflow.pyfunc.load_model("models:/digits-mlp@champion")
x, y = test[:]
print(f"Test accuracy: {(champion.predict(x.numpy()).argmax(1) == y.numpy()).mean():.1%}")
