"""The code format: the model pickled with the code that its forward pass needs."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from trackstop.packaging import loader, trial
from trackstop.packaging.call import Call, invent
from trackstop.packaging.options import Register
from trackstop.packaging.pickler import dump
from trackstop.packaging.reach import Reach
from trackstop.packaging.reference import Probe, Unfit, outcome, require_same
from trackstop.packaging.requirements import Origins
from trackstop.packaging.sizes import Survey


def write_bundle(survey: Survey, folder: Path, register: Register) -> set[str]:
    """Write the model and its code, and return the library modules that they use.

    Raises:
        Unfit: Something that `forward` needs cannot be bundled.
    """
    origins = Origins(register.requirements)
    _forget_batches(survey.model, survey.call)
    for path in map(Path, register.code_paths):
        for file in path.rglob("*.py") if path.is_dir() else [path]:
            target = folder / "code" / file.relative_to(path.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    reach = Reach(survey.model, origins)
    bundled = {path.stem for path in (folder / "code").iterdir()}
    for name in sorted(reach.imports):
        top = name.partition(".")[0]
        if top not in bundled and (origins.is_own(top) if top else not register.code_paths):
            raise Unfit(
                f"it imports your module {name!r} as it runs; move the import to the top of the "
                "file, or name the module in Register(code_paths=[...])"
            )
    try:
        libraries = dump(survey.model, folder / "data" / "model.pth", reach, origins)
    except OSError:
        raise
    except Exception as error:
        raise Unfit(f"pickling it failed ({trial.brief(error)})") from error
    (folder / "data" / "pickle_module_info.txt").write_text("pickle")  # For mlflow.pytorch.
    return libraries | {name for name in reach.imports if not origins.is_own(name)}


def verify_bundle(survey: Survey, folder: Path, loader_name: str, register: Register) -> None:
    """Load the bundle in a process that cannot import the user's code, and compare outputs.

    Raises:
        Unfit: It does not load there, or answers otherwise.
    """
    # Afresh, since `_forget_batches` may have changed what the model carries between calls.
    answers = [
        (p.inputs, outcome(survey.model, survey.call.using(p.inputs))) for p in survey.probes
    ]
    probes = [Probe(inputs, outputs) for inputs, outputs in answers if not isinstance(outputs, str)]
    if not probes:
        raise Unfit(f"the model fails without the batches that it had stored ({answers[0][1]})")
    origins = Origins(register.requirements)
    absent = {top for name in list(sys.modules) if origins.is_own(top := name.partition(".")[0])}
    job = {"inputs": [probe.inputs for probe in probes], "absent": [*absent, "trackstop"]}
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, "job"), Path(scratch, "result")]
        torch.save(job, files[0])
        paths = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        process = subprocess.run(
            [sys.executable, "-P", trial.__file__, folder.absolute(), loader_name, *files],
            cwd=scratch,
            env={**os.environ, "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if process.returncode:
            said = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise Unfit(f"the process that loads it ended with {process.returncode} ({said})")
        results = torch.load(files[1])
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)
    for result, probe in zip(results, probes, strict=True):
        require_same("the bundle, away from your source and any GPU,", result, probe)


def _forget_batches(model: nn.Module, call: Call) -> None:
    """Overwrite what `forward` keeps of its inputs, such as attention maps, using made-up ones."""
    blank = invent(call.outline(), varied=False)
    lists = [v for module in model.modules() for v in vars(module).values() if isinstance(v, list)]
    buffers = [
        (m, {k: b if b is None else b.clone() for k, b in m._buffers.items()})
        for m in model.modules()
    ]
    for _ in range(2):  # A list that grows the second time too is a record and no cache.
        lengths = [len(each) for each in lists]
        with suppress(Exception), torch.no_grad():
            loader.call(model, blank.template, blank.tensors)
    for each, length in zip(lists, lengths, strict=True):
        if len(each) > length:
            each.clear()
    for module, before in buffers:
        stored = before.keys() - module._non_persistent_buffers_set
        module._buffers.update({name: before[name] for name in stored})
