"""Writing the bundle, and checking it in a process that cannot import the user's code."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from trackstop.compat.torch import persistent_buffers
from trackstop.errors import TrackstopError
from trackstop.packaging import manifest, runner
from trackstop.packaging.call import Call
from trackstop.packaging.comparison import Probe, describe_mismatch, run_model
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.options import Register
from trackstop.packaging.outline import made_up
from trackstop.packaging.requirements import OwnCode, pins, top_level
from trackstop.packaging.sizes import ProbedModel
from trackstop.system.imports import environment_with_import_paths


class CodeFormat:
    """Stores the pickle as ``data/model.pth``, and the user's `code_paths` under ``code/``."""

    failure = "Bundling the model's code did not work"
    fix = (
        "Make forward depend only on its inputs, the model's attributes and code that it names "
        "directly."
    )

    def write(self, probed: ProbedModel, folder: Path, register: Register) -> None:
        """Pickle the model with what `forward` can reach, and pin the libraries that it uses."""
        manifest.start_package(folder, probed, register)
        _copy_code_paths(register, folder / "code")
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
    from trackstop.packaging.formats.code.pickler import save_model
    from trackstop.packaging.formats.code.reachability import Reachability

    own_code = OwnCode(register.requirements)
    reachable = Reachability(probed.model, own_code)
    _require_importable(reachable.imports, own_code, folder / "code", register)
    if summarised := reachable.summarised_arrays():
        name = summarised[0]
        raise TrackstopError(
            f"The model needs a bundle of its code, which would store all rows of {name!r}, "
            "although forward uses only a statistic of them. Compute that once, as in "
            f"self.register_buffer('mean', {name}.mean(0), persistent=False), "
            "and read the buffer."
        )
    try:
        libraries = save_model(
            probed.model,
            folder / "data" / "model.pth",
            reachable,
            own_code,
            drops_unread=drops_unread,
        )
    except OSError:
        raise
    except Exception as error:  # Pickling runs the code of every object that it meets.
        raise FormatError(f"pickling it failed ({runner.describe_error(error)})") from error
    (folder / "data" / "pickle_module_info.txt").write_text("pickle")  # For mlflow.pytorch.
    libraries |= {name for name in reachable.imports if not own_code.includes(name)}
    requirements = pins(libraries, register.requirements)
    manifest.write_manifest(
        folder, probed, format="code", call=probed.call, requirements=requirements
    )


def _verify(probed: ProbedModel, folder: Path, register: Register) -> None:
    probes = _repeat_probes(probed)
    own_code = OwnCode(register.requirements)
    own_modules = {top_level(name) for name in list(sys.modules) if own_code.includes(name)}
    job = runner.Job(
        inputs=[probe.inputs for probe in probes], hidden_modules=[*own_modules, "trackstop"]
    )
    results = _run_in_new_process(folder, job)
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)
    subject = "the bundle, away from your source and any GPU,"
    for result, probe in zip(results, probes, strict=True):
        if mismatch := describe_mismatch(subject, result, probe):
            raise FormatError(mismatch)


def _copy_code_paths(register: Register, code_folder: Path) -> None:
    for path in map(Path, register.code_paths):
        files = path.rglob("*.py") if path.is_dir() else [path]
        for file in files:
            target = code_folder / file.relative_to(path.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def _require_importable(
    imports: set[str], own_code: OwnCode, code_folder: Path, register: Register
) -> None:
    """Refuse a model that imports one of the user's modules as it runs, unless that is copied."""
    copied = {path.stem for path in code_folder.iterdir()}
    for name in sorted(imports):
        if name.startswith("."):
            missing = not register.code_paths
        else:
            missing = own_code.includes(name) and top_level(name) not in copied
        if missing:
            raise FormatError(
                f"it imports your module {name!r} as it runs; move the import to the top of the "
                "file, or name the module in Register(code_paths=[...])"
            )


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
        outcome = run_model(probed.model, probed.call.using(probe.inputs))
        if isinstance(outcome, str):
            errors.append(outcome)
        else:
            probes.append(Probe(probe.inputs, outcome))
    if not probes:
        raise FormatError(f"the model fails without the batches that it had stored ({errors[0]})")
    return probes


def _run_in_new_process(folder: Path, job: runner.Job) -> list[runner.Outcome]:
    with tempfile.TemporaryDirectory() as scratch:
        job_file, result_file = Path(scratch, "job"), Path(scratch, "result")
        torch.save(job, job_file)
        script = [sys.executable, "-P", runner.__file__]
        process = subprocess.run(
            [*script, folder.absolute(), manifest.loader_name(), job_file, result_file],
            cwd=scratch,
            env=environment_with_import_paths() | {"CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if process.returncode:
            last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise FormatError(
                f"the process that loads it ended with {process.returncode} ({last_line})"
            )
        results: list[runner.Outcome] = torch.load(result_file)
        return results
