"""The descriptions of a run and of its model version."""

import re

from trackstop.journal.receipt import Outcome
from trackstop.journal.records import End, Start

_SIGNATURE = "*Written by trackstop.*"
_LONGEST = 3000


def of_run(monitor: str, end: End, outcome: Outcome) -> str:
    """Why it ended, its best, and what became of its model."""
    sentences = [end.message]
    if best := end.best:
        sentences.append(f"The best {monitor} was {best.value:.6g}, at {best.place}.")
    if outcome.version and end.model:
        sentences.append(f"Registered as version {outcome.version} of {end.model.name}.")
    return f"{_as_text(' '.join(filter(None, [*sentences, outcome.note])))}\n\n{_SIGNATURE}"


def of_version(start: Start, end: End, run_name: str) -> str:
    """One line: the score, on which data, and where it comes from."""
    assert end.best
    data = f" on {start.dataset}" if start.dataset else ""
    score = f"{start.monitor} {end.best.value:.6g}{data}"
    return _as_text(f"{score}, at {end.best.place} of the run {run_name}.")


def is_replaceable(description: str | None) -> bool:
    """Whether a run's description is empty or trackstop's own."""
    return not description or description.endswith(_SIGNATURE)


def _as_text(text: str) -> str:
    """The UI reads Markdown and HTML. An underscore inside a word means nothing there."""
    line = " ".join(text[:_LONGEST].split())
    escaped = re.sub(r"[\\`*\[\]#|~!]|(?<!\w)_|_(?!\w)", r"\\\g<0>", line)
    return escaped.replace("&", "&amp;").replace("<", "&lt;")
