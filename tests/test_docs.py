"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import inspect
import re
from pathlib import Path

import mlflow
import pytest

import trackstop as ts

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]

# What the manual takes for granted: the reader's own training code.
OWN_CODE = """
import dataclasses, itertools, pathlib
import mlflow, torch
from torch.nn.functional import cross_entropy
import trackstop as ts

torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(96, 8), torch.randint(3, (96,)))
loader = torch.utils.data.DataLoader(torch.utils.data.Subset(data, range(64)), 32)

def build():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
    return model, torch.optim.Adam(model.parameters(), 0.05)

def train_step(x, y):
    loss = cross_entropy(model(x), y)
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    return loss

def train_epoch():
    for x, y in loader:
        train_step(x, y)

def evaluate(model):
    x, y = data[64:]
    return cross_entropy(model.eval()(x), y)

model, optimizer = build()
critic, critic_optimizer = build()
"""


def run_blocks(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        namespace = {"__name__": __name__}
        exec(OWN_CODE + block, namespace)
        yield namespace


def test_the_readme_ends_with_a_champion(client):
    (namespace,) = run_blocks("README.md")
    result, (x, _) = namespace["run"].result, namespace["data"][:]
    assert result.reason == "patience"
    served = mlflow.pyfunc.load_model(result.model_uri).predict(x.numpy())
    assert served == pytest.approx(namespace["model"](x).detach().numpy(), abs=1e-5)
    assert client.get_model_version_by_alias("digits-mlp", "champion")


@pytest.mark.parametrize(
    "page",
    [
        "loop",
        "tracking",
        "rules",
        "averaging",
        "mlflow",
        "resume",
        "checkpoints",
        "distributed",
        "raw-input",
    ],
)
def test_a_pages_code_runs(client, page):
    runs = [namespace["run"] for namespace in run_blocks(f"docs/{page}.md") if "run" in namespace]
    assert runs
    assert all(run.result.synced and run.result.best_value is not None for run in runs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text()
    members = [name for name in dir(ts.Run) if not name.startswith("_")]
    names = [*ts.__all__, *inspect.signature(ts.track).parameters, *members]
    assert [name for name in names if not re.search(rf"[`(.]{name}\b", reference)] == []
