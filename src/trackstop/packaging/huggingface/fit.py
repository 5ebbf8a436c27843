"""Which models and processors the format can hold, and at which task."""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trackstop.model.shards import runs_on_all_ranks
from trackstop.model.unwrap import plain_key, served_module
from trackstop.packaging.call import Call
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.manifest import Form
from trackstop.packaging.options import TASK_ALIASES, Register

# Each task, and the table in which Transformers lists its classes. The first that has one wins.
_CLASS_TABLES = {
    "text2text-generation": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "text-generation": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "text-classification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "token-classification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "image-classification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    "fill-mask": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "feature-extraction": "MODEL_MAPPING_NAMES",
}
_TEXT: Form = {"type": "text", "dtype": "object"}


@dataclass(frozen=True)
class Parts:
    """What is stored.

    Attributes:
        module: The served module, which may be a PEFT model.
        base: The Transformers model: that module, or the one under its adapter.
        cls: The class of `base` in Transformers.
        adapter: The name of the active adapter, if there is one.
        task: One of `options.TASKS`.
        component: MLflow's name for the kind of `processor`.
    """

    module: Any
    base: Any
    cls: Any
    adapter: str | None
    task: str
    processor: Any
    component: str


def parts_of(model: nn.Module, register: Register) -> Parts:
    """Raise `FormatError` for what cannot be stored, whatever the weights."""
    module: Any = served_module(model)
    peft = sys.modules.get("peft")
    is_adapted = peft is not None and isinstance(module, peft.PeftModel)
    base = module.get_base_model() if is_adapted else module
    name = type(base).__name__.removeprefix("FSDP")
    cls = _in_transformers(name, base)
    if cls is None or not hasattr(base, "config"):
        raise FormatError(f"{name} is not a class of Transformers, nor a PEFT model around one")
    if getattr(base, "hf_quantizer", None) is not None:
        raise FormatError("it is quantized, and could not be verified on the CPU")
    if is_adapted and len(module.active_adapters) != 1:
        raise FormatError("it has several active adapters")
    task = _task(name, register.task)
    component = "image_processor" if task == "image-classification" else "tokenizer"
    processor = getattr(register.processor, component, register.processor)
    _require_processor(processor, component, base)
    adapter = module.active_adapters[0] if is_adapted else None
    return Parts(module, base, cls, adapter, task, processor, component)


def require_fit(model: nn.Module, register: Register) -> None:
    """Raise `FormatError` for all that can be known before training."""
    parts = parts_of(model, register)
    input_form(parts, register, None)
    if parts.adapter or runs_on_all_ranks(model):
        return
    with torch.device("meta"):
        stock = parts.cls(copy.deepcopy(parts.base.config)).state_dict()
    own = {plain_key(key): value for key, value in parts.base.state_dict().items()}
    for key, tensor in stock.items():
        if key not in own or own[key].shape != tensor.shape:
            raise FormatError(f"its {key!r} is not as its class builds it from its config")


def input_form(parts: Parts, register: Register, validated: Call | None) -> Form:
    """What the served model takes: texts, named columns of them, or images."""
    if parts.component == "image_processor":
        wanted, item = ("image", "bytes"), {"type": "image", "base64": True, "mode": "RGB"}
    else:
        wanted, item = ("text", "text"), _TEXT
    if register.example is None:
        if validated and _has_pairs(parts, validated):
            return {"type": "table", "columns": {"text": _TEXT, "text_pair": _TEXT}}
        return {"type": "list", "item": item}
    from trackstop.packaging.raw import forms  # Only an example needs pandas.

    try:
        form = forms.describe(register.example)
    except TypeError:
        form = {"type": "any"}
    row = form.get("item", form)
    if row["type"] in wanted:
        return {"type": "list", "item": item}
    columns = form.get("columns") or row.get("fields") or {}
    most = 2 if parts.task == "text-classification" else 1
    are_texts = all(each.get("item", each)["type"] == "text" for each in columns.values())
    if item is _TEXT and are_texts and 1 <= len(columns) <= most:
        return {"type": "table", "columns": dict.fromkeys(columns, _TEXT)}
    expected = "texts" if item is _TEXT else "images"
    raise FormatError(f"with a processor, the example must be a list of {expected}, or left out")


def validated_rows(call: Call) -> list[list[int]]:
    """The token ids of each row of a call, without masked padding."""
    ids, mask = call.tensors.get("input_ids"), call.tensors.get("attention_mask")
    if ids is None or ids.ndim != 2:
        return []
    if mask is None or mask.shape != ids.shape:
        mask = torch.ones_like(ids)
    return [row[kept.bool()].tolist() for row, kept in zip(ids.cpu(), mask.cpu(), strict=True)]


def require_own_tokens(parts: Parts, validated: Call) -> None:
    """Raise `FormatError` if validation's token ids cannot have come from the tokenizer."""
    rows = [row for row in validated_rows(validated) if row]
    if parts.component != "tokenizer" or not rows:
        return
    problem = "validation's texts were encoded by another tokenizer"
    if (highest := max(map(max, rows))) >= len(parts.processor):
        raise FormatError(f"{problem}: they have the id {highest}, and this one has no such token")
    firsts, seconds = {row[0] for row in rows}, {row[1] for row in rows if len(row) > 1}
    start = parts.processor("a")["input_ids"][0]
    is_framed = parts.task.endswith("classification") and start in parts.processor.all_special_ids
    adds_start = start != parts.processor("a", add_special_tokens=False)["input_ids"][0]
    if is_framed and adds_start and len(firsts) == 1 < len(seconds) and firsts != {start}:
        raise FormatError(f"{problem}: they start with the id {firsts.pop()}, and not {start}")


def _has_pairs(parts: Parts, validated: Call) -> bool:
    """Whether each validated row has the separators of a pair of texts."""
    tokenizer, rows = parts.processor, validated_rows(validated)
    if parts.task != "text-classification" or not rows:
        return False
    in_pair = tokenizer.num_special_tokens_to_add(pair=True)
    separators = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id, tokenizer.pad_token_id}
    counts = {sum(token in separators for token in row) for row in rows}
    return in_pair > tokenizer.num_special_tokens_to_add() and counts == {in_pair}


def _in_transformers(name: str, instance: object) -> Any:
    """The library's class of this name, if `instance` is one."""
    if not any(cls.__module__.startswith("transformers.") for cls in type(instance).__mro__):
        return None
    import transformers

    cls = getattr(transformers, name, None)
    is_own_class = type(instance) is cls or type(instance).__name__ == f"FSDP{name}"
    return cls if is_own_class else None


def _task(class_name: str, given: str | None) -> str:
    from transformers.models.auto import modeling_auto

    def has_class(task: str) -> bool:
        listed = getattr(modeling_auto, _CLASS_TABLES[task]).values()
        return any(class_name in ([each] if isinstance(each, str) else each) for each in listed)

    possible = list(filter(has_class, _CLASS_TABLES))
    if given and (task := TASK_ALIASES.get(given, given)) in possible:
        return task
    if given:
        raise FormatError(f"{class_name} cannot do {given!r}; its tasks are {possible}")
    if not possible:
        raise FormatError(f"{class_name} has none of the tasks {list(_CLASS_TABLES)}")
    if possible == ["feature-extraction"]:
        raise FormatError(
            f"{class_name} has no head; to serve its states, pass task={possible[0]!r}"
        )
    return possible[0]


def _require_processor(processor: Any, component: str, base: Any) -> None:
    what = component.replace("_", " ")
    if processor is None:
        raise FormatError(f"it needs its {what}, as processor=")
    name = type(processor).__name__
    is_tokenizer = hasattr(processor, "convert_ids_to_tokens")
    if _in_transformers(name, processor) is None or is_tokenizer != (component == "tokenizer"):
        raise FormatError(f"{name} is no {what} of Transformers")
    known = getattr(base.config.get_text_config(), "vocab_size", None)
    if is_tokenizer and known and processor.vocab_size > known:
        raise FormatError(
            f"the tokenizer has {processor.vocab_size} tokens and the model only {known}, so they "
            "do not belong together"
        )
