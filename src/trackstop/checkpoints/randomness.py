"""The random state of a process: Python's, NumPy's and torch's."""

import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch


def random_state(parameters: Iterable[torch.Tensor]) -> dict[str, Any]:
    """The global generators' states, with those of the accelerators that hold `parameters`."""
    version, words, gauss = random.getstate()
    devices = {parameter.device for parameter in parameters} - {torch.device("cpu")}
    return {
        "python": (version, np.array(words, dtype=np.int64), gauss),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "devices": {
            str(each): torch.get_device_module(each).get_rng_state(each) for each in devices
        },
    }


def set_random_state(state: Mapping[str, Any], parameters: Iterable[torch.Tensor]) -> None:
    """Undo `random_state`."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device in {parameter.device for parameter in parameters}:
        if str(device) in state["devices"]:
            torch.get_device_module(device).set_rng_state(state["devices"][str(device)], device)
