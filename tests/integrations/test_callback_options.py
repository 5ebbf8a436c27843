"""The callbacks' typed options are those of `track`."""

import inspect

import trackstop as ts
from trackstop.integrations.options import CallbackOptions


def test_the_typed_options_are_in_step_with_track():
    options = inspect.signature(ts.track).parameters.keys() - {"model", "optimizer"}
    assert CallbackOptions.__optional_keys__ == options - {"state", "resume"}
