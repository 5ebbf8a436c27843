"""Writing the folder that MLflow's transformers flavor expects, and the manifest."""

import copy
import json
import platform
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from trackstop.checkpoints.hub import Revision
from trackstop.packaging import manifest
from trackstop.packaging.huggingface import entry, pretrained
from trackstop.packaging.huggingface.fit import Parts
from trackstop.packaging.huggingface.weights import Locations
from trackstop.packaging.manifest import Form
from trackstop.packaging.options import Register
from trackstop.packaging.requirements import pins
from trackstop.store.masking import MASK, is_secret, mask_text

_NEW_TOKENS = 256  # As in the pipelines of Transformers.
_SHORTEST_SECRET = 8
# A tokenizer saves these only if they were given to its constructor.
_ASSIGNABLE = ("padding_side", "truncation_side", "model_input_names")
_SETTINGS = ("*config.json", "special_tokens_map.json")
_TEXT, _FLOAT, _INTEGER = {"type": "text"}, {"type": "float"}, {"type": "integer"}
_ENTITY = {"word": _TEXT, "start": _INTEGER, "end": _INTEGER, "label": _TEXT, "score": _FLOAT}


def write_settings(parts: Parts, weights: Mapping[str, Any], folder: Path) -> None:
    """Write all but the weights and the manifest."""
    config = copy.deepcopy(parts.base.config)
    config.architectures, config.dtype = [parts.cls.__name__], _dtype(weights)
    config.save_pretrained(folder / "model")
    if parts.base.can_generate():
        # Its `save_pretrained` refuses settings that `generate` only warns of.
        parts.base.generation_config.to_json_file(folder / "model" / "generation_config.json")
    component = folder / "components" / parts.component
    parts.processor.save_pretrained(component)
    if getattr(parts.processor, "is_fast", False) and (component / "tokenizer.json").exists():
        # Without its indentation, which is more than half of the file.
        parts.processor.backend_tokenizer.save(str(component / "tokenizer.json"), pretty=False)
    if (file := component / "tokenizer_config.json").exists():
        assigned = {name: getattr(parts.processor, name) for name in _ASSIGNABLE}
        settings = json.loads(file.read_text(encoding="utf-8")) | assigned
        file.write_text(json.dumps(settings, indent=2), encoding="utf-8")
    if parts.adapter:
        adapter = copy.deepcopy(parts.module.peft_config[parts.adapter])
        if isinstance(getattr(adapter, "init_lora_weights", None), str):
            adapter.init_lora_weights = True  # PiSSA and the like would change the base again.
        adapter.save_pretrained(str(folder / "peft"))
    for file in (file for pattern in _SETTINGS for file in folder.rglob(pattern)):
        settings = json.loads(file.read_text(encoding="utf-8"))
        if (masked := _masked(settings, "")) != settings:
            file.write_text(json.dumps(masked, indent=2), encoding="utf-8")
    for module in (manifest.LOADER, manifest.READING, manifest.PRETRAINED, manifest.TASKS):
        manifest.copy_module(module, folder)
    (folder / "data").mkdir()
    manifest.write_native_entry(folder)
    if _needs_entry(parts):
        _write_entry(folder / "entry")


def write_manifest(
    parts: Parts,
    weights: Mapping[str, Any],
    register: Register,
    folder: Path,
    *,
    form: Form,
    base: Revision | Locations,
) -> dict[str, Any]:
    """Write and return it. `base` says where the weights of the Transformers model are."""
    is_on_hub = isinstance(base, Revision)
    stored = {
        "loader": manifest.module_name(manifest.PRETRAINED),
        "task": parts.task,
        "model_class": parts.cls.__name__,
        "dtype": _dtype(weights),
        "name": mask_text(parts.base.name_or_path),
        "revision": base.commit if isinstance(base, Revision) else None,
        "base_weights": base if parts.adapter and not is_on_hub else None,
        "adapter": parts.adapter,
        "component": parts.component,
        "processor_class": type(parts.processor).__name__,
    }
    content = {
        "version": manifest.VERSION,
        "format": "transformers",
        "loader": manifest.module_name(manifest.LOADER),
        "transformers": stored,
        "flavor": _flavor(parts, stored),
        "raw": {
            "loader": manifest.module_name(manifest.TASKS),
            "reader": manifest.module_name(manifest.READING),
            "input": form,
            "output": _output_form(parts),
            "params": _generation_params(parts),
        },
        "requirements": pins(_libraries(parts), register.requirements),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    (folder / "data" / "manifest.json").write_text(json.dumps(content), encoding="utf-8")
    return content


def _dtype(weights: Mapping[str, Any]) -> str:
    """That of the largest weight: an adapter, or a norm, may be kept in a higher precision."""
    floats = [
        each for each in weights.values() if torch.is_tensor(each) and each.is_floating_point()
    ]
    return str(max(floats, key=torch.Tensor.numel).dtype).removeprefix("torch.")


def _masked(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, name) for item in value]
    if not isinstance(value, str):
        return value
    return MASK if len(value) >= _SHORTEST_SECRET and is_secret(name, value) else mask_text(value)


def _needs_entry(parts: Parts) -> bool:
    return parts.adapter is not None or parts.task == "text2text-generation"


def _write_entry(folder: Path) -> None:
    folder.mkdir()
    shutil.copyfile(entry.__file__, folder / "stored_model.py")
    config = {
        "model_type": "bert",  # Any type that Transformers knows. Nothing is built from it.
        "architectures": [entry.StoredModel.__name__],
        "auto_map": {"AutoModel": f"stored_model.{entry.StoredModel.__name__}"},
    }
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")


def _flavor(parts: Parts, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The entry of MLmodel from which `mlflow.transformers.load_model` works."""
    task = pretrained.TEXT_TO_TEXT if parts.task == "text2text-generation" else parts.task
    flavor = {
        "transformers_version": transformers.__version__,
        "task": task,
        "instance_type": f"{task.title().replace('-', '')}Pipeline",
        "torch_dtype": f"torch.{stored['dtype']}",
        "pipeline_model_type": stored["model_class"],
        "source_model_name": stored["name"],
        "model_binary": "model",
        "components": [parts.component],
        f"{parts.component}_type": stored["processor_class"],
        "code": None,
    }
    if _needs_entry(parts):
        flavor |= {
            "pipeline_model_type": entry.StoredModel.__name__,
            "model_binary": "entry",
            "code": "code",
        }
    if stored["revision"]:
        flavor["base_model_revision"] = stored["revision"]
    return flavor


def _output_form(parts: Parts) -> Form:
    items: dict[str, Form] = {
        "token-classification": {"type": "list", "item": {"type": "dict", "fields": _ENTITY}},
        "feature-extraction": {"type": "array", "dtype": "float32", "shape": [-1, -1]},
    }
    if parts.task not in ("text-classification", "image-classification"):
        return {"type": "list", "item": items.get(parts.task, _TEXT)}
    columns: dict[str, Form] = {"label": _TEXT, "score": _FLOAT}
    config = parts.base.config
    has_several_targets = config.problem_type == "regression" and config.num_labels > 1
    if has_several_targets or config.problem_type == "multi_label_classification":
        columns = {name: {"type": "list", "item": each} for name, each in columns.items()}
    return {"type": "table", "columns": columns}


def _generation_params(parts: Parts) -> list[dict[str, Any]]:
    """What a request may set, with the model's own settings as defaults."""
    if not parts.task.endswith("generation"):
        return []
    own = parts.base.generation_config
    defaults = {
        "max_new_tokens": 0 if own.max_length else _NEW_TOKENS,
        "num_beams": 1,
        "do_sample": False,
        "temperature": 1.0,
        "top_k": 50,
        "top_p": 1.0,
    }
    for name, default in defaults.items():
        if (value := getattr(own, name)) is not None:
            defaults[name] = type(default)(value)
    if parts.task == "text-generation":
        defaults["return_full_text"] = True
    types = {bool: "boolean", int: "long", float: "double"}
    return [{"name": k, "dtype": types[type(v)], "default": v} for k, v in defaults.items()]


def _libraries(parts: Parts) -> set[str]:
    libraries = {"transformers", "tokenizers", "pandas"}
    optional = {
        "peft": parts.adapter is not None,
        "PIL": parts.component == "image_processor",
        "torchvision": getattr(parts.processor, "backend", None) == "torchvision",
        "sentencepiece": hasattr(parts.processor, "sp_model"),
        "timm": any(type(each).__module__.startswith("timm.") for each in parts.base.modules()),
    }
    return libraries | {name for name, is_needed in optional.items() if is_needed}
