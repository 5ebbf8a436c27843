"""Each public name explains itself in `help()`, and the examples in the source run."""

import dataclasses
import doctest
import importlib
import inspect
import pkgutil
import re
import typing

import pytest

import trackstop as ts
from trackstop.integrations import lightning, optuna, transformers

EXPORTED = {name: getattr(ts, name) for name in ts.__all__}
PUBLIC = {
    **EXPORTED,
    **{f"Run.{name}": getattr(ts.Run, name) for name in vars(ts.Run) if name[0] != "_"},
    "classic.EarlyStopping": ts.classic.EarlyStopping,
    "lightning": lightning.TrackstopCallback,
    "transformers": transformers.TrackstopCallback,
    "optuna": optuna.OptunaListener,
}
del PUBLIC["classic"]
MODULES = [each.name for each in pkgutil.walk_packages(ts.__path__, "trackstop.")]
MODULES.remove("trackstop.__main__")


def arguments(thing):
    if dataclasses.is_dataclass(thing):
        return [field.name for field in dataclasses.fields(thing)]
    return list(inspect.signature(thing).parameters) if inspect.isfunction(thing) else []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_and_names_its_arguments(name):
    text = inspect.getdoc(PUBLIC[name])
    assert ">>> " in text
    if not name.startswith("Run."):
        assert [each for each in arguments(PUBLIC[name]) if not re.search(each, text)] == []


def test_every_returned_type_of_ours_is_exported():
    functions = [getattr(each, "fget", each) for each in PUBLIC.values()]
    for function in filter(inspect.isfunction, functions):
        returned = typing.get_type_hints(function)["return"]
        for kind in (returned, *typing.get_args(returned)):
            if isinstance(kind, type) and kind.__module__.startswith("trackstop"):
                assert kind in EXPORTED.values()


def test_the_examples_in_the_source_run():
    outcomes = {name: doctest.testmod(importlib.import_module(name)) for name in MODULES}
    assert [name for name, outcome in outcomes.items() if outcome.failed] == []
    assert sum(outcome.attempted for outcome in outcomes.values()) > 40
