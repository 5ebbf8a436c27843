"""A code bundle holds what `forward` needs and nothing else, and works away from its source."""

import collections
import importlib
import sys
import textwrap

import numpy as np
import pytest
import torch
from support import zoo
from support.packing import Watched, contents, holds, pack, served, weights_of
from torch import nn

from trackstop.errors import TrackstopError
from trackstop.packaging.options import Register
from trackstop.packaging.requirements import pins

CODE = Register("model", format="code")

NOTEBOOK = """
import argparse, dataclasses, enum, functools, json
import numpy as np, torch
from torch import nn

X = torch.randn(200, 8)
ARRAY = X.numpy()
TOKEN = "hf_not_for_sharing"
MEAN = X.mean(0)

class Kind(enum.Enum):
    SOFT = 1

@dataclasses.dataclass
class Config:
    gain: float = 2.0
    kind: Kind = Kind.SOFT
    api_key: str = ""

@dataclasses.dataclass
class Result:
    logits: torch.Tensor

@functools.lru_cache
def offset(width):
    return torch.arange(width)

class Net(nn.Module):
    def __init__(self):
        super(Net, self).__init__()
        self.linear = nn.utils.parametrizations.weight_norm(nn.Linear(X.shape[1], 3))
        self.config = Config(api_key=TOKEN)
        self.args = argparse.Namespace(task="rank", token=TOKEN)
        self.data, self.history = X, []
        self.settings = {"steps": 1, "hub": {"hf_token": TOKEN}}
        self.dataset = torch.utils.data.TensorDataset(X)
        self.linear.calibration = X[:50]
        self.squash = lambda x: self.linear(x).tanh()

    def update(self):
        return self(X), TOKEN

    def head_rank(self, x):
        return x + offset(3)

    def rare(self, x):
        return -x * self.config.gain

    def forward(self, x):
        self.last = x.view(-1, X.shape[1], 1).view(-1, ARRAY.shape[1])
        self.history.append(x)
        y = self.squash(self.last - MEAN) * (len(X) / 200) * self.settings["steps"]
        if x.data.max() > 1000 and self.config.kind is Kind.SOFT:
            y = self.rare(y)
        return Result(getattr(self, f"head_{self.args.task}")(y))
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules into a source folder, and imports the first."""
    source = tmp_path / "source"
    source.mkdir()
    monkeypatch.syspath_prepend(source)
    names = []

    def write(**modules):
        for name, text in modules.items():
            (source / f"{name}.py").write_text(textwrap.dedent(text))
            sys.modules.pop(name, None)
            names.append(name)
        importlib.invalidate_caches()
        return importlib.import_module(next(iter(modules)))

    yield write
    for name in names:
        sys.modules.pop(name, None)


def test_a_notebooks_class_is_bundled_without_the_notebooks_data(folder):
    cells = {"__name__": "__main__"}
    exec(NOTEBOOK, cells)
    model = cells["Net"]()
    assert pack(model, folder, cells["X"][:20]).note
    assert not holds(folder, cells["X"]) and b"hf_not_for_sharing" not in contents(folder)
    assert len(contents(folder)) < 40_000
    for x in (torch.randn(2, 8), torch.full((2, 8), 2000.0)):  # No probe took the second branch.
        np.testing.assert_allclose(
            served(folder).predict(x.numpy())["logits"], model(x).logits.detach(), atol=1e-6
        )
    assert cells["Net"].forward.__globals__ is cells, "loading must not rewrite the live class"


def test_two_versions_of_one_module_load_side_by_side(tmp_path, project):
    net = """
        import helpers, torch
        class Net(torch.nn.Module):
            def forward(self, x):
                import yaml
                return helpers.scale(x)
        """
    for factor in (2, 30):
        helpers = f"PASSWORD = 'hunter2'\ndef scale(x):\n    return x * {factor}"
        pack(
            project(net=net, helpers=helpers).Net(),
            tmp_path / str(factor),
            torch.ones(2),
            register=CODE,
        )
    two, thirty = served(tmp_path / "2"), served(tmp_path / "30")
    assert [model.predict(np.ones(1))[0] for model in (two, thirty)] == [2, 30]
    assert b"hunter2" not in contents(tmp_path / "2")
    required = [line.split("==")[0] for line in two.manifest["requirements"]]
    assert required == ["torch", "numpy", "cloudpickle", "PyYAML"]


def test_a_module_imported_inside_forward_needs_code_paths(folder, project):
    net = """
        import torch
        class Net(torch.nn.Module):
            def forward(self, x):
                from late import double
                return double(x)
        """
    module = project(net=net, late="def double(x):\n    return 2 * x")
    with pytest.raises(TrackstopError, match=r"'late' as it runs.*code_paths"):
        pack(module.Net(), folder, torch.ones(2), register=CODE)
    paths = [sys.modules["late"].__file__]
    pack(
        module.Net(), folder, torch.ones(2), register=Register("m", None, "code", code_paths=paths)
    )
    assert [path.name for path in (folder / "code").glob("[!t]*")] == ["late.py"]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("__import__('net').GAIN", "No module named 'net'"),
        ("float(open('gain.txt').read())", "FileNotFoundError"),
        ("os.getpid()", "other outputs"),
    ],
)
def test_a_model_that_works_only_at_home_is_refused(
    folder, project, step, reason, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gain.txt").write_text("2")
    lines = ["import os, torch", "GAIN = 2", "class Net(torch.nn.Module):"]
    module = project(net="\n".join([*lines, f"    def forward(self, x): return x * {step} % 7.31"]))
    with pytest.raises(TrackstopError, match=f"away from your source.*{reason}"):
        pack(module.Net(), folder, torch.ones(2), register=CODE)
    assert not folder.exists()


def test_a_lightning_module_leaves_its_trainer_and_data_behind(folder):
    import lightning
    import torchmetrics

    data = torch.randn(40, 8)

    class Module(lightning.LightningModule):
        def __init__(self, width=3, api_key=None):
            super().__init__()
            self.save_hyperparameters()
            self.net, self.error = zoo.mlp(), torchmetrics.CatMetric()

        def forward(self, x):
            return self.net(x.to(self.device))[:, : self.hparams.width]

        def validation_step(self, batch):
            self.error.update(batch)
            return self(batch)

        def val_dataloader(self):
            return torch.utils.data.DataLoader(data, batch_size=8)

    model = Module(api_key="hf_not_for_sharing")
    packager = Watched(model, CODE)
    lightning.Trainer(accelerator="cpu", barebones=True).validate(model, verbose=False)
    packager.package(weights_of(model), folder)
    assert model.trainer and not holds(folder, data)
    assert b"hf_not_for_sharing" not in contents(folder)
    np.testing.assert_array_equal(served(folder).predict(data.numpy()), model.eval()(data).detach())


def test_requirements_have_no_local_labels_and_the_users_own_win():
    assert pins(["json", "sklearn.svm"], ["NumPy>=2", "timm"]) == [
        f"torch=={torch.__version__.partition('+')[0]}",
        "NumPy>=2",
        f"scikit-learn=={importlib.metadata.version('scikit-learn')}",
        "timm",
    ]


def test_a_librarys_own_hooks_keep_working_in_a_bundle(folder):
    model, (_, batch) = zoo.bert(), zoo.text(4, 9)
    pack(model, folder, **batch, output_hidden_states=True, register=CODE)
    answer = served(folder).predict({name: tensor.numpy() for name, tensor in batch.items()})
    expected = model(**batch, output_hidden_states=True).hidden_states[1]
    np.testing.assert_allclose(answer["hidden_states_1"], expected.detach(), atol=1e-6)


def test_a_sparse_buffer_is_bundled(folder):
    class Propagating(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("adjacency", torch.eye(3).flip(0).to_sparse())

        def forward(self, x):
            return torch.sparse.mm(self.adjacency, x.T).T

    pack(Propagating(), folder, torch.randn(4, 3))
    assert served(folder).predict(np.array([[1, 2, 3]])).tolist() == [[3, 2, 1]]


def test_the_list_of_attributes_that_python_3_13_adds_keeps_none_of_them(folder):
    class Computed(nn.Linear):
        __static_attributes__ = ("activation", "patients")

        def forward(self, x):
            return getattr(torch, self.activation)(super().forward(x))

    model = Computed(8, 3)
    model.activation, model.patients = "relu", ["PRIVATE"]
    pack(model, folder, torch.randn(4, 8), register=CODE)
    assert b"PRIVATE" not in contents(folder)


def test_secrets_and_rows_are_left_out_of_any_container_that_forward_reads(folder):
    class Configured(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.settings["scale"] * self.library.data["scale"]

    model = Configured(8, 3)
    model.settings = collections.OrderedDict(
        scale=2.0,
        password="s3cr3t-ordered",
        sources={"all": [{"password": "s3cr3t-listed"}, ["--token", "s3cr3t-flag"]]},
        train_texts=["a private row"],
    )
    wrapped = collections.UserString("s3cr3t-wrapped")
    model.library = collections.UserDict(scale=3.0, password="s3cr3t-held", api_key=wrapped)
    model.settings["scales"] = {"classes": ("secret", "confidential")}
    pack(model, folder, torch.randn(4, 8), register=CODE)
    assert b"confidential" in contents(folder)
    assert b"s3cr3t" not in contents(folder) and b"private row" not in contents(folder)
    assert model.settings["password"] == "s3cr3t-ordered" and "api_key" in model.library


def test_an_entry_whose_key_is_computed_is_kept(folder):
    class Computing(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.settings["scale"] + self.settings[f"shift{x.ndim}"]

    model = Computing(8, 3)
    model.settings = {"scale": 2.0, "shift2": torch.ones(3)}
    assert pack(model, folder, torch.randn(4, 8), register=CODE).format == "code"


def test_a_secret_that_forward_could_read_is_masked(folder):
    class Reporting(nn.Linear):
        def forward(self, x):
            if self.training:
                print(self.api_key, self.url)
            return super().forward(x)

    model = Reporting(8, 3)
    model.api_key, model.url = "s3cr3t-value", "postgresql://ann:hunter2@db/sets"
    pack(model, folder, torch.randn(4, 8), register=CODE)
    assert b"s3cr3t" not in contents(folder) and b"hunter2" not in contents(folder)
