"""The curve in the `trainer_state.json` that a Transformers Trainer saves."""

import json
from typing import Any

from trackstop.errors import TrackstopError
from trackstop.reports.replay.recording import Curve

_SUMMARY = "train_runtime"  # The Trainer logs it once, when training has ended.


def read_trainer_state(name: str, text: str, monitor: str) -> tuple[Curve, list[str]]:
    """Its evaluations as a curve, and notes on what was left out."""
    state, history = _parse(text)
    logged = sorted({key for entry in history for key in entry})
    key = next((key for key in (monitor, f"eval_{monitor}") if key in logged), None)
    if key is None:
        raise TrackstopError(f"no entry has {monitor!r}. Set --monitor to one of {logged!r:.600}.")
    values, steps, afterwards = [], [], 0
    ended_at = None
    for number, entry in enumerate(history, 1):
        step, value = entry.get("step"), entry.get(key)
        if _SUMMARY in entry:
            ended_at = step
        if value is None:
            continue
        if not isinstance(value, int | float):
            raise TrackstopError(f"entry {number} of the log has {value!r:.60} as its {key}.")
        if ended_at is not None and step == ended_at:
            afterwards += 1
        else:
            values.append(float(value))
            steps.append(step)
    # Those may have scored an earlier checkpoint, or other data.
    notes = (
        [f"Evaluations left out, since made after training: {afterwards}."] if afterwards else []
    )
    counted = [step for step in steps if isinstance(step, int)]
    complete = 0 < (state.get("max_steps") or 0) <= (state.get("global_step") or 0)
    return Curve(name, values, complete, counted if counted == steps else None), notes


def _parse(text: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The state and its log. A script may have saved the log alone."""
    try:
        content = json.loads(text)  # Unlike orjson, it reads the NaN that the Trainer writes.
    except json.JSONDecodeError as error:
        raise TrackstopError(
            f"it is not one whole JSON document ({error}). Pass a trainer_state.json, or a CSV."
        ) from None
    state = content if isinstance(content, dict) else {"log_history": content}
    history = state.get("log_history")
    if not isinstance(history, list) or not all(isinstance(entry, dict) for entry in history):
        raise TrackstopError("it has no log_history. Pass a trainer_state.json, or a CSV.")
    return state, history
