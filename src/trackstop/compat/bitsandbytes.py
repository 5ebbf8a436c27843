"""The layers of bitsandbytes, whose scales `load_state_dict` ignores or refuses."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

_REPACKS = "support_avx512bf16_for_cpu"


def is_quantized(parameter: object) -> bool:
    """Whether it is a weight of that library, with its scales among its attributes."""
    return type(parameter).__module__.startswith("bitsandbytes.")


def empty_like(parameter: Any, copy: Callable[[object], object]) -> nn.Parameter:
    """A quantized weight on the CPU, with no values yet and a `copy` of each attribute."""
    values = torch.empty(parameter.shape, dtype=parameter.dtype, device="cpu")
    empty: nn.Parameter = type(parameter)(values, requires_grad=parameter.requires_grad)
    for name, value in vars(parameter).items():
        # Its link to its layer is only used to quantize, and would be a cycle in a pickle.
        setattr(empty, name, None if name == "module" else copy(value))
    return empty


def keep_training_layout(model: nn.Module) -> None:
    """Keep 4-bit layers from repacking their weights in eval mode, as they do on some CPUs.

    Reading the state dict of a repacked layer changes its scales. Each checkpoint would then alter
    the model, and hold other weights than were validated.
    """
    for _, layer in _layers(model):
        if not getattr(layer, _REPACKS, False):
            continue
        setattr(layer, _REPACKS, False)
        if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
            layer.state_dict()  # It unpacks the weights, but may leave the scales transposed.
            scales = layer.weight.quant_state
            if scales.absmax.ndim == 2:
                scales.absmax = scales.absmax.T.reshape(-1).float()


@torch.no_grad()
def put_scales(model: nn.Module, live: Mapping[str, Any], stored: Mapping[str, Any]) -> set[str]:
    """Give the layers their stored scales, and return the keys that this has taken care of.

    Args:
        model: The model.
        live: Its state dict.
        stored: What to load, under the same keys.
    """
    done: set[str] = set()
    for prefix, layer in _layers(model):
        if (key := f"{prefix}SCB") in live:
            live[key].copy_(stored[key])
            done.add(key)
            for holder in (
                layer.weight,
                layer.state,
            ):  # In a copy, they are not the weight.
                if getattr(holder, "CB", None) is not None:
                    holder.CB.copy_(stored[f"{prefix}weight"])
        elif (scales := getattr(layer.weight, "quant_state", None)) is not None:
            keys = {name: f"{prefix}weight.{name}" for name in scales.as_dict(packed=True)}
            if not live.keys() >= set(keys.values()):
                continue
            if not all(torch.equal(live[key].cpu(), stored[key].cpu()) for key in keys.values()):
                entries = {name: stored[key].clone() for name, key in keys.items()}
                loaded = type(scales).from_dict(entries, layer.weight.device)
                layer.quant_state = layer.weight.quant_state = loaded
            done.update(keys.values())
    return done


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each layer with a weight of that library, and the prefix of its keys."""
    if "bitsandbytes" not in sys.modules:
        return
    for name, layer in model.named_modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if is_quantized(weight):
            yield f"{name}." if name else "", layer
