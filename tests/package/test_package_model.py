"""Packaging is a function of a model, weights and options, which tries a table of formats."""

import numpy as np
import pytest
import torch
from support import zoo
from support.packing import served, weights_of
from torch import nn

from trackstop.errors import TrackstopError
from trackstop.packaging import package
from trackstop.packaging.formats import FORMATS
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.options import Register
from trackstop.packaging.package import Package, package_model
from trackstop.packaging.runner import state_restored


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize("format", FORMATS)
def test_stored_weights_are_packaged_without_a_run(folder, format):
    trained, x = zoo.mlp().eval(), torch.randn(4, 8)
    result = package_model(zoo.mlp(), weights_of(trained), Register("m", x, format), folder)
    assert result == Package(format)
    np.testing.assert_allclose(served(folder).predict(x.numpy()), trained(x).detach(), atol=1e-6)


def test_without_inputs_an_example_is_asked_for(folder):
    with pytest.raises(TrackstopError, match="example=batch"):
        package_model(zoo.mlp(), weights_of(zoo.mlp()), Register("m"), folder)
    assert not folder.exists()


def test_a_format_that_fails_leaves_nothing_to_the_next(folder, monkeypatch):
    class Unverifiable:
        def write(self, probed, folder, register):
            (folder / "leftover").touch()

        def verify(self, probed, folder, register):
            raise FormatError("it is a test")

        failure = fix = ""

    monkeypatch.setattr(package, "FORMATS", {"first": Unverifiable(), **FORMATS})
    result = package_model(
        zoo.mlp(), weights_of(zoo.mlp()), Register("m", torch.ones(2, 8)), folder
    )
    assert result == Package("pt2", "it is a test")
    assert sorted(path.name for path in folder.iterdir()) == ["code", "data"]


def test_strided_convolutions_over_a_sequence_get_a_graph_for_every_length(folder):
    model = nn.Sequential(nn.Conv1d(3, 4, 3, 2, 1), nn.Conv1d(4, 4, 3, 2, 1))
    package_model(model, weights_of(model), Register("m", torch.randn(4, 3, 20), "pt2"), folder)
    for x in (torch.randn(1, 3, 1), torch.randn(1, 3, 3), torch.randn(5, 3, 90)):
        np.testing.assert_allclose(served(folder).predict(x.numpy()), model(x).detach(), atol=1e-6)


def test_what_a_trial_run_writes_to_buffers_is_taken_back():
    model, kept = nn.Module(), torch.zeros(1)
    for name, value in {"unset": None, "replaced": kept, "cleared": kept}.items():
        model.register_buffer(name, value)
    with state_restored(model):
        kept.add_(1)
        model.unset, model.replaced, model.cleared = torch.ones(1), torch.ones(1), None
    assert model.unset is None and model.replaced is kept and model.cleared is kept
    assert kept.item() == 0
