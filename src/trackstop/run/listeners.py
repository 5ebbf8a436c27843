"""Passing a run's events to the user's listeners and to the display."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from trackstop.controllers.combined import as_list
from trackstop.errors import require, require_choice
from trackstop.events import Event, Stopped

if TYPE_CHECKING:
    from trackstop.run.display import Display

Listener = Callable[[Event], object]

# A closed terminal or stream, or one that lacks a character, must not end training.
_DISPLAY_ERRORS = (OSError, ValueError)


class Listeners:
    """The user's listeners and the display."""

    def __init__(self, listeners: Listener | Sequence[Listener], progress: bool | None) -> None:
        self._listeners: list[Listener] = as_list(listeners)
        for listener in self._listeners:
            require(callable(listener), "listeners", listener, "callables that take one event")
        require_choice("progress", progress, (None, True, False))
        self._wants_display = progress in (None, True)
        self._display: Display | None = None
        self._stop_request: Stopped | None = None

    def add_display(self, sync_command: str) -> None:
        """Show the run from now on, unless that is turned off."""
        if self._wants_display:
            from trackstop.run.display import Display

            self._display = Display(sync_command)

    def notify(self, *events: Event) -> None:
        """Pass events on. An error in a listener is the user's, and is raised."""
        if self._display:
            with suppress(*_DISPLAY_ERRORS):
                for event in events:
                    self._display(event)
                self._display.draw()
        for event in events:
            for listener in self._listeners:
                answer = listener(event)
                if isinstance(answer, Stopped) and self._stop_request is None:
                    self._stop_request = answer

    def take_stop_request(self) -> Stopped | None:
        """The first stop that a listener has asked for since the last call."""
        request, self._stop_request = self._stop_request, None
        return request

    def end_live_display(self) -> None:
        """Leave its last state on the screen. The summary is still to come."""
        if self._display:
            with suppress(*_DISPLAY_ERRORS):
                self._display.close()
