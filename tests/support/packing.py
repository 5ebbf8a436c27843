"""Packaging a model the way a run does, and looking into the result."""

import json

import torch

from trackstop.model.observer import CallObserver
from trackstop.model.unwrap import plain_key, unwrap
from trackstop.packaging import loader
from trackstop.packaging.options import Register
from trackstop.packaging.recording import CallRecorder
from trackstop.run.registration import Registration
from trackstop.run.validation import ValidationWatch


class Watched:
    """A run's registration with an observer of its own. Closing it is a check that is the best."""

    def __init__(self, model, register):
        self.observer, self.outline, self._closed = CallObserver(model), None, False
        self.recorder = CallRecorder(model, with_outputs=True)
        self.registration = Registration(model, register, self.recorder)
        self.watch = ValidationWatch(model, self.observer, self.recorder)

    def check(self, is_best=True):
        validated = self.watch.end_pass()
        with self.watch.paused():
            self.registration.on_check(validated, is_best=is_best)
        self.outline = validated.recorded and self.recorder.outline(validated.recorded)
        return self

    def close(self):
        if not self._closed:
            self.check()
        self._closed = True
        self.observer.close()

    def package(self, weights, folder):
        """Package `weights`. Without `close`, they are held to no witness."""
        if not self._closed:
            self.check(is_best=False)
        self.observer.close()
        return self.registration.package(weights, folder)


def weights_of(model):
    state = unwrap(model).state_dict()
    return {plain_key(k): v.clone() if torch.is_tensor(v) else v for k, v in state.items()}


def pack(model, folder, *args, register=None, **kwargs):
    """Validate `model` once on the arguments, and package it."""
    packager = Watched(model, register or Register("model"))
    with torch.no_grad():
        model.eval()(*args, **kwargs)
    packager.close()
    return packager.package(weights_of(model), folder)


def served(folder):
    return loader.Model(folder / "data")


def as_pyfunc(folder):
    """Complete the folder as the shipper does, and load it."""
    import mlflow

    from trackstop.shipper.worker.mlmodel import write_mlmodel

    write_mlmodel(folder, folder, model_id="m-1", run_id="r-1")
    return mlflow.pyfunc.load_model(str(folder))


def post(pyfunc, body):
    """The predictions of MLflow's scoring server for a JSON value, or for the text of a CSV."""
    from mlflow.pyfunc.scoring_server import invocations

    kind, data = (
        ("text/csv", body) if isinstance(body, str) else ("application/json", json.dumps(body))
    )
    reply = invocations(data, kind, pyfunc, pyfunc.metadata.get_input_schema())
    return json.loads(reply.response)["predictions"]


def signature(folder, part="inputs"):
    return {spec["name"]: spec["shape"] for spec in served(folder).manifest[part]}


def contents(folder):
    """Every byte of the package; torch's archives are not compressed."""
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def holds(folder, tensor):
    """Whether any row of `tensor` is in the package."""
    stored = contents(folder)
    return any(row.numpy().tobytes() in stored for row in tensor.detach())
