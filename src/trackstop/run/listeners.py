"""Who hears a run's events."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from trackstop.controllers.combined import as_list
from trackstop.errors import require, require_choice
from trackstop.events import Event, Stopped

if TYPE_CHECKING:
    from trackstop.run.display import Display

Listener = Callable[[Event], object]


class Audience:
    """The user's listeners and the display.

    Attributes:
        stop: The first stop that a listener has asked for.
    """

    def __init__(self, listeners: Listener | Sequence[Listener], progress: bool | None) -> None:
        self._listeners: list[Listener] = as_list(listeners)
        for listener in self._listeners:
            require(callable(listener), "listeners", listener, "callables that take one event")
        require_choice("progress", progress, (None, True, False))
        self._progress = progress in (None, True)
        self._display: Display | None = None
        self.stop: Stopped | None = None

    def show(self, sync_command: str) -> None:
        """Add the display, unless it is turned off."""
        if self._progress:
            from trackstop.run.display import Display

            self._display = Display(sync_command)

    def tell(self, *events: Event) -> None:
        """Pass events on. An error in a listener is the user's, and is raised."""
        if self._display:
            with suppress(OSError, UnicodeError):  # A closed terminal must not end training.
                for event in events:
                    self._display(event)
                self._display.draw()
        for event in events:
            for listener in self._listeners:
                if isinstance(answer := listener(event), Stopped) and self.stop is None:
                    self.stop = answer

    def hush(self) -> None:
        """End the live display."""
        if self._display:
            with suppress(OSError, UnicodeError):
                self._display.close()
