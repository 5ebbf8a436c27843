"""A listener that shows a run on standard error: live in a terminal or notebook, else as lines."""

import sys
import time
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trackstop import events
from trackstop.controllers.combined import place
from trackstop.events import Result
from trackstop.store.uris import resolve_uri
from trackstop.system.shell import shell_command

_REFRESH_SECONDS = 0.5


class Display:
    """Shows epoch or step, monitor, best, patience and rate, and a summary at the end."""

    def __init__(self, sync_command: str) -> None:
        self._sync_command = sync_command
        self._started = events.Started(None, "", "", 0)
        self._epoch: events.EpochStarted | None = None
        self._steps: events.StepsStarted | None = None
        self._checked: events.Checked | None = None
        self._patience: int | None = None
        self._unshown = False
        self._live: Live | None = None
        self._cell: Any = None
        self._cell_due = 0.0

    def __call__(self, event: events.Event) -> None:
        """Take in an event. Nothing is drawn until `draw`."""
        match event:
            case events.Started():
                self._started = event
                self._open()
            case events.EpochStarted():
                self._epoch = event
            case events.StepsStarted():
                self._steps = event
            case events.Checked():
                self._checked, self._patience, self._unshown = event, None, True
            case events.PatienceCounted() if self._patience is None:
                self._patience = event.patience
            case events.Finished():
                _say(self._summary(event.result))

    def draw(self) -> None:
        """Show the latest check, now that all of its events are in."""
        if self._cell is not None:
            if time.monotonic() >= self._cell_due:
                self._cell_due = time.monotonic() + _REFRESH_SECONDS
                self._cell.update(self._bundle(), raw=True)
        elif self._live is None and self._unshown:
            _say(f"{self._title()}  {self._figures()}")
        self._unshown = False

    def close(self) -> None:
        """Leave the last state on the screen."""
        self._cell_due = 0
        self.draw()
        if self._live:
            self._live.stop()

    def _open(self) -> None:
        if self._started.epoch or self._started.step:
            reached = place(self._started.epoch, self._started.step)
            _say(f"trackstop: resuming a run that had reached {reached}.")
        ipython = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):
            self._cell = ipython.display.display(self._bundle(), raw=True, display_id=True)
        elif sys.stderr and sys.stderr.isatty():
            self._live = Live(
                console=Console(stderr=True),
                get_renderable=self._panel,
                refresh_per_second=1 / _REFRESH_SECONDS,
                # Redirected output goes to standard error, which must not empty a pipe or file.
                redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
            )
            self._live.start()

    def _position(self) -> tuple[str, int, int | None]:
        """Where the run is in words, and how much of which total is done."""
        latest = self._checked or self._started
        if self._steps:
            step = max(self._steps.step, latest.step or 0)
            return f"step {step}/{self._steps.total}", step, self._steps.total
        epoch = self._epoch.epoch if self._epoch else latest.epoch
        total = self._epoch.total if self._epoch else None
        words = f"epoch {epoch} ({epoch + 1}/{total})" if total else f"epoch {epoch}"
        if latest.step is not None:
            words = f"{words} step {latest.step}" if self._epoch else f"step {latest.step}"
        return words, epoch + 1, total

    def _title(self) -> str:
        words, _, _ = self._position()
        return " ".join(filter(None, [self._started.name, words]))

    def _figures(self) -> str:
        if (checked := self._checked) is None:
            return f"no {self._started.monitor} yet"
        parts = [f"{self._started.monitor} {checked.value:.5g}"]
        if checked.best_value is not None:
            best_place = place(checked.best_epoch, checked.best_step)
            parts.append(f"best {checked.best_value:.5g} ({best_place})")
        if self._patience:
            parts.append(f"patience {checked.patience_counter}/{self._patience}")
        if checked.rates:
            parts.append("lr " + ", ".join(f"{rate:.3g}" for rate in checked.rates[:3]))
        return "  ".join(parts)

    def _panel(self) -> RenderableType:
        grid, head = Table.grid(), Table.grid(padding=(0, 2))
        _, done, total = self._position()
        bar = ProgressBar(total, done, width=30) if total else ""
        head.add_row(Text(self._title(), style="bold"), bar)
        grid.add_row(head)
        grid.add_row(Text(self._figures()))
        return grid

    def _bundle(self) -> dict[str, str]:
        return {"text/plain": f"{self._title()}  {self._figures()}"}

    def _summary(self, result: Result) -> str:
        lines = [f"trackstop: {result.message} ({result.reason})"]
        if result.best_value is not None:
            best_place = place(result.best_epoch, result.best_step)
            best = f"{self._started.monitor} {result.best_value:.6g} at {best_place}"
            lines += [f"  best     {best}", f"  weights  {result.checkpoint}"]
        if result.model_uri:
            lines.append(f"  model    {result.model_uri}")
        if result.served_call:
            lines.append(f"  serves   {result.served_call}")
        if result.note:
            lines.append(f"  note     {result.note}")
        if not result.synced:
            lines.append(f"  deliver  {self._sync_command}")
        elif (uri := result.tracking_uri or "").startswith("http"):
            lines.append(f"  view     {uri} (run {result.run_id})")
        else:
            other = shell_command("trackstop", "ui", "--tracking-uri", uri)
            lines.append(
                f"  view     {'trackstop ui (or: mlflow ui)' if uri == resolve_uri() else other}"
            )
        return "\n".join(lines)


def _say(text: str) -> None:
    if sys.stderr:
        print(text, file=sys.stderr, flush=True)
