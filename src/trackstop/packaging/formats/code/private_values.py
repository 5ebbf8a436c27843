"""Keeping secrets and rows of data out of the containers that a bundle stores."""

from collections import OrderedDict, defaultdict
from enum import Enum
from typing import Any

from torch import nn

from trackstop.packaging.formats.code.reachability import Reachability
from trackstop.packaging.replica import TRAINING_OBJECTS
from trackstop.store.masking import MASK, is_distinctive, is_secret, mask_command, mask_text

# A shorter value that forward reads under a secret's name is a setting: `token = "cls"`.
_SHORTEST_SECRET = 8
_CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple)
_MODULE_STATE = frozenset(vars(nn.Module()))


class PrivateValues:
    """Makes the form in which values are stored. One without anything private stays itself.

    Args:
        reachable: What `forward` can read.
        drops_unread: Whether dicts of settings lose the data under keys that no code names.
    """

    def __init__(self, reachable: Reachability, *, drops_unread: bool) -> None:
        self._reachable, self._drops_unread = reachable, drops_unread
        # By id, the original and its stored form, so that what was shared still is.
        self._containers: dict[int, tuple[object, object]] = {}

    def removed_from(self, value: Any, name: object, *, is_users: bool = False) -> Any:
        """`value` as it is to be stored. `is_users` if no library's code reads it."""
        if isinstance(name, str) and name.startswith("__"):
            return value
        if type(value) is str and isinstance(name, str):
            masked = MASK if _is_long_secret(name, value) else mask_text(value)
            return value if masked == value else masked
        if type(value) not in _CONTAINERS:
            return value
        if id(value) not in self._containers:
            self._containers[id(value)] = value, value  # It may contain itself.
            is_users = is_users and name not in _MODULE_STATE
            if isinstance(value, dict):
                stored: object = self._stored_dict(value, is_users)
            else:
                stored = self._stored_sequence(value, is_users)
            self._containers[id(value)] = value, stored
        return self._containers[id(value)][1]

    def masked(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        """`entries` with all of their keys, which a library may count on. Itself if unchanged."""
        stored = {key: self.removed_from(item, key) for key, item in entries.items()}
        return entries if all(stored[key] is item for key, item in entries.items()) else stored

    def _stored_dict(self, entries: dict[Any, Any], is_users: bool) -> dict[Any, Any]:
        unread = {
            key for key in entries if isinstance(key, str) and not self._reachable.needs(dict, key)
        }
        # A table is read with computed keys, and settings with keys that the code names.
        are_settings = any(isinstance(key, str) and key not in unread for key in entries)
        drops_data = self._drops_unread and is_users and are_settings
        dropped, changed = [], {}
        for key, item in entries.items():
            is_unread_secret = key in unread and isinstance(item, str) and is_secret(key, item)
            is_unread_data = (
                drops_data
                and key in unread
                and _is_data(item)
                and not self._reachable.has_text(key)
            )
            if is_unread_secret or is_unread_data or _wraps_secret(key, item):
                dropped.append(key)
            elif (stored := self.removed_from(item, key, is_users=is_users)) is not item:
                changed[key] = stored
        if not (dropped or changed):
            return entries
        duplicate = entries.copy()
        for key in dropped:
            del duplicate[key]
        for key, stored in changed.items():
            duplicate[key] = stored
        return duplicate

    def _stored_sequence(self, items: Any, is_users: bool) -> object:
        stored = [self.removed_from(item, None, is_users=is_users) for item in items]
        places = [index for index, item in enumerate(items) if type(item) is str]
        texts = [items[index] for index in places]
        is_pair = len(items) == len(texts) == 2  # It may be a name and its value.
        if is_pair and _is_long_secret(*texts) and is_distinctive(texts[1]):
            stored[1] = MASK
        # One look at all of them is much quicker for a vocabulary, and finds `--token x`.
        elif texts and mask_text(joined := " ".join(texts)) != joined:
            for index, text, masked in zip(places, texts, mask_command(texts), strict=True):
                stored[index] = text if masked == text else masked
        is_same = all(new is old for new, old in zip(stored, items, strict=True))
        return items if is_same else type(items)(stored)


def _is_long_secret(name: str, text: str) -> bool:
    return len(text) >= _SHORTEST_SECRET and is_secret(name, text)


def _wraps_secret(key: object, item: object) -> bool:
    """Whether `item` is an object around the secret itself, as OmegaConf has for each value."""
    if not isinstance(key, str) or callable(item) or isinstance(item, Enum):
        return False
    parts = getattr(item, "__dict__", {}).values()
    return any(type(part) is str and _is_long_secret(key, part) for part in parts)


def _is_data(value: object) -> bool:
    is_array = hasattr(type(value), "__array__") and bool(getattr(value, "shape", ()))
    return is_array or isinstance(value, (list, tuple, set, *TRAINING_OBJECTS))
