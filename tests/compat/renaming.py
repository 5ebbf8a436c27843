"""Pretending that a library's next release has renamed a private name."""

import inspect

import pytest

from trackstop.compat.fallback import warn_missing


@pytest.fixture(autouse=True)
def nothing_said_yet():
    """Each missing name is reported once in a process."""
    warn_missing.cache_clear()


def rename(monkeypatch, name, *owners):
    """Rename `name` in these classes or modules, and wherever their own functions use it."""
    new = f"{name}_renamed"

    def renamed(items):
        return tuple(new if item == name else in_constant(item) for item in items)

    def in_constant(item):
        if inspect.iscode(item):
            return item.replace(co_names=renamed(item.co_names), co_consts=renamed(item.co_consts))
        return renamed(item) if isinstance(item, tuple) else item

    for owner in owners:
        for member in list(vars(owner).values()):
            function = member.fget if isinstance(member, property) else member
            while inspect.isfunction(function):
                monkeypatch.setattr(function, "__code__", in_constant(function.__code__))
                function = getattr(function, "__wrapped__", None)
        if name in vars(owner):
            monkeypatch.setattr(owner, new, vars(owner)[name], raising=False)
            monkeypatch.delattr(owner, name)
