"""Holding a reloaded Transformers package to the weights, the witness and the user's processor."""

import io
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from trackstop.packaging.arguments import without_secrets
from trackstop.packaging.call import Call, from_example
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.huggingface.fit import Parts, validated_rows
from trackstop.packaging.manifest import Form
from trackstop.packaging.options import Register
from trackstop.packaging.replay import WitnessError, require_reproduced
from trackstop.packaging.witness import Witness
from trackstop.system.memory import discard

_CHUNK_VALUES = 2**21
_SENTENCE = "A short text, with 2 Words in CAPITALS and a café."
# An original that an adapter replaces never runs. A prompt is stored as its encoder's output.
_NOT_COMPARED = (".original_module.", "prompt_encoder.")


def first_difference(reloaded: nn.Module, weights: Mapping[str, Any]) -> str | None:
    """The key of a weight that `reloaded` has otherwise, after which that model is of no use.

    An equal parameter gives up its memory for that of `weights`, so no second copy builds up.
    """
    for key, tensor in reloaded.state_dict(keep_vars=True).items():
        if any(part in key for part in _NOT_COMPARED):
            continue
        own = weights.get(key)
        if not isinstance(own, torch.Tensor) or own.shape != tensor.shape:
            return key
        own = own.detach()
        if own.data_ptr() == tensor.data_ptr():  # It is tied to one that has been compared.
            continue
        is_alike = own.is_cpu and own.dtype == tensor.dtype and tensor.is_contiguous()
        is_replaced = is_alike and isinstance(tensor, nn.Parameter)
        chunks = (each.reshape(-1).split(_CHUNK_VALUES) for each in (tensor.detach(), own))
        for loaded, expected in zip(*chunks, strict=True):
            if not torch.equal(loaded, expected.cpu()):
                return key
            if is_replaced:
                discard(loaded.data_ptr(), loaded.nbytes)
        if is_replaced:
            tensor.data = own
    return None


def require_witnessed(reloaded: nn.Module, witness: Witness) -> None:
    """Raise `FormatError` unless the model answers the witness's call as validation's did."""
    try:
        require_reproduced(reloaded, replace(witness, call=without_secrets(witness.call)))
    except WitnessError as error:
        raise FormatError(
            f"built anew from its config and weights, it does not answer as it did at the best "
            f"check ({error.difference}), as after a change to its layers, hooks or forward"
        ) from error


def example_rows(register: Register) -> list[Any]:
    """The example as a list of texts, of images, or of dicts of texts."""
    example: Any = register.example
    if hasattr(example, "columns"):
        return list(example.to_dict("records"))
    if isinstance(example, Mapping) and not isinstance(next(iter(example.values())), str):
        return [dict(zip(example, row, strict=True)) for row in zip(*example.values(), strict=True)]
    if isinstance(example, str | bytes | Mapping) or hasattr(example, "convert"):
        return [example]
    return [] if example is None else list(example)


def raw_items(parts: Parts, register: Register, validated: Call | None) -> list[Any]:
    """Texts or images to try: the example's first, then validation's own, and a made-up one."""
    items = example_rows(register)
    if parts.component == "image_processor":
        from PIL import Image

        images = [
            Image.open(io.BytesIO(each)) if isinstance(each, bytes) else each for each in items
        ]
        noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), "uint8")
        return [*(image.convert("RGB") for image in images), Image.fromarray(noise)]
    texts = [next(iter(each.values())) if isinstance(each, Mapping) else each for each in items]
    rows = validated_rows(validated) if validated else []
    texts += [parts.processor.decode(row, skip_special_tokens=True) for row in rows]
    return [*filter(str.strip, texts), _SENTENCE]


def probe_call(parts: Parts, item: Any) -> Call:
    """A call of the model on one text or image, for where validation has left no witness."""
    inputs = dict(parts.processor(item, return_tensors="pt"))
    inputs.pop("token_type_ids", None)
    if parts.task == "text2text-generation":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return from_example(parts.module.forward, inputs)


def require_same_encoding(parts: Parts, reloaded: Any, items: list[Any]) -> None:
    """Raise `FormatError` unless the reloaded processor makes of `items` what the user's does."""
    for item in items:
        actual, expected = (each(item, return_tensors="pt") for each in (reloaded, parts.processor))
        if actual.keys() != expected.keys() or not all(
            torch.equal(actual[name], expected[name]) for name in expected
        ):
            raise FormatError(
                f"its {parts.component} encodes otherwise once it is saved and loaded"
            )


def require_image_size(parts: Parts, image: Any, validated: Call) -> None:
    """Raise `FormatError` if the processor makes images of a fixed size, but not validation's."""
    seen = validated.tensors.get("pixel_values")
    made, turned = (
        parts.processor(each, return_tensors="pt")["pixel_values"].shape[1:]
        for each in (image, image.resize((image.height, 2 * image.width)))
    )
    if seen is not None and made == turned != seen.shape[1:]:
        raise FormatError(
            f"its processor makes images of shape {tuple(made)}, and validation had "
            f"{tuple(seen.shape[1:])}"
        )


def quick_item(parts: Parts, form: Form, items: list[Any]) -> Any:
    """One that the task takes, and answers soon."""
    if parts.component != "tokenizer":
        return items[0]
    text = min(items, key=len)[:20]
    if parts.task == "fill-mask":
        return f"{parts.processor.mask_token} {text}"
    return {"text": text, "text_pair": text} if len(form.get("columns", ())) == 2 else text
