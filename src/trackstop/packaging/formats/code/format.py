"""Writing the bundle, and checking it in a process that cannot import the user's code."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from trackstop.compat.torch import persistent_buffers
from trackstop.packaging import manifest
from trackstop.packaging.call import Call
from trackstop.packaging.comparison import Probe, run_model
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.new_process import verify_in_new_process
from trackstop.packaging.options import Register
from trackstop.packaging.outline import made_up
from trackstop.packaging.requirements import pins
from trackstop.packaging.sizes import ProbedModel


class CodeFormat:
    """Stores the pickle as ``data/model.pth``, and the user's `code_paths` under ``code/``."""

    failure = "Bundling the model's code did not work"
    fix = (
        "Make forward, preprocess and postprocess depend only on their inputs, the model's "
        "attributes, fitted objects and code that they name directly, and not on a data set."
    )

    def write(self, probed: ProbedModel, folder: Path, register: Register) -> None:
        """Pickle the model with what `forward` can reach, and pin the libraries that it uses."""
        manifest.start_package(folder, probed, register)
        _forget_batches(probed.model, probed.call)
        _write_bundle(probed, folder, register, drops_unread=True)

    def verify(self, probed: ProbedModel, folder: Path, register: Register) -> None:
        """Run the bundle on every probe in a new process."""
        try:
            _verify(probed, folder, register)
        except FormatError:  # It may compute the key of an entry that was left out of a dict.
            bundle = folder / "data" / "model.pth"
            size = bundle.stat().st_size
            _write_bundle(probed, folder, register, drops_unread=False)
            if bundle.stat().st_size == size:
                raise
            _verify(probed, folder, register)


def _write_bundle(
    probed: ProbedModel, folder: Path, register: Register, *, drops_unread: bool
) -> None:
    # Imported here, because most models never need cloudpickle.
    from trackstop.packaging.formats.code import bundle

    bundle.copy_code_paths(register, folder / "code")
    bundle.attach_steps(probed.model, register)
    file = folder / "data" / "model.pth"
    libraries = bundle.write_bundle(
        probed.model, file, register, drops_unread=drops_unread, copies=probed.copies
    )
    (folder / "data" / "pickle_module_info.txt").write_text("pickle")  # For mlflow.pytorch.
    if probed.raw:
        libraries |= probed.raw.libraries()
    requirements = pins(libraries, register.requirements)
    manifest.write_manifest(
        folder, probed, format="code", call=probed.call, requirements=requirements
    )


def _verify(probed: ProbedModel, folder: Path, register: Register) -> None:
    verify_in_new_process(folder, probed, _repeat_probes(probed), register)


def _forget_batches(model: nn.Module, call: Call) -> None:
    """Overwrite what `forward` keeps of its inputs, such as attention maps, using made-up ones."""
    invented = made_up(call, random_integers=False)

    def run() -> None:
        # A model may refuse made-up values with any error.
        with suppress(Exception), torch.no_grad():
            invented.make(model, invented.tensors)

    attributes = [value for module in model.modules() for value in vars(module).values()]
    lists = [value for value in attributes if isinstance(value, list)]
    saved_buffers = [
        (module, name, None if buffer is None else buffer.clone())
        for module in model.modules()
        for name, buffer in persistent_buffers(module).items()
    ]
    run()
    lengths = [len(each) for each in lists]
    run()
    for each, length in zip(lists, lengths, strict=True):
        if len(each) > length:  # A cache grows once. This grows at every call, so it is a history.
            each.clear()
    for module, name, buffer in saved_buffers:
        setattr(module, name, buffer)


def _repeat_probes(probed: ProbedModel) -> list[Probe]:
    """The probes with fresh outputs, since `_forget_batches` may have changed the model."""
    probes = []
    errors = []
    for probe in probed.probes:
        call = replace(probed.call, template=probe.template or probed.call.template)
        if call.has_objects():  # They cannot be sent to it, but its own `preprocess` makes some.
            continue
        outcome = run_model(probed.model, call.using(probe.inputs))
        if isinstance(outcome, str):
            errors.append(outcome)
        else:
            probes.append(replace(probe, outputs=outcome))
    if errors and not probes:
        raise FormatError(f"the model fails without the batches that it had stored ({errors[0]})")
    return probes
