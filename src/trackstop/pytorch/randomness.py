"""The random state of a process: Python's, NumPy's and torch's."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def random_state() -> dict[str, Any]:
    """The global generators' states. Of accelerators, only the one that this process uses."""
    version, words, gauss = random.getstate()
    state = {
        "python": (version, np.array(words, dtype=np.int64), gauss),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if device := _accelerator():
        state["accelerator"] = device.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    """Undo `random_state`."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "accelerator" in state and (device := _accelerator()):
        device.set_rng_state(state["accelerator"])


def _accelerator() -> Any:
    device = torch.accelerator.current_accelerator(check_available=True)
    module = device and torch.get_device_module(device)
    return module if module and getattr(module, "is_initialized", lambda: True)() else None
