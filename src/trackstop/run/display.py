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
from trackstop.events import Result
from trackstop.store.uris import resolve_uri
from trackstop.system.shell import shell_command

_REFRESH_SECONDS = 0.5


class Display:
    """Shows epoch, monitor, best, patience and rate, and a summary at the end."""

    def __init__(self, sync_command: str) -> None:
        self._sync_command = sync_command
        self._started = events.Started(None, "", "", 0)
        self._epoch: events.EpochStarted | None = None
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
        if self._started.epoch:
            _say(f"trackstop: resuming a run that had reached epoch {self._started.epoch}.")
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

    def _position(self) -> int:
        if self._epoch:
            return self._epoch.epoch
        return self._checked.epoch if self._checked else self._started.epoch

    def _title(self) -> str:
        total = self._epoch and self._epoch.total
        limit = f" ({self._position() + 1}/{total})" if total else ""
        return " ".join(filter(None, [self._started.name, f"epoch {self._position()}{limit}"]))

    def _figures(self) -> str:
        if (checked := self._checked) is None:
            return f"no {self._started.monitor} yet"
        parts = [f"{self._started.monitor} {checked.value:.5g}"]
        if checked.best_value is not None:
            parts.append(f"best {checked.best_value:.5g} (epoch {checked.best_epoch})")
        if self._patience:
            parts.append(f"patience {checked.patience_counter}/{self._patience}")
        if checked.rates:
            parts.append("lr " + ", ".join(f"{rate:.3g}" for rate in checked.rates[:3]))
        return "  ".join(parts)

    def _panel(self) -> RenderableType:
        grid, head = Table.grid(), Table.grid(padding=(0, 2))
        total = self._epoch.total if self._epoch else None
        bar = ProgressBar(total, self._position() + 1, width=30) if total else ""
        head.add_row(Text(self._title(), style="bold"), bar)
        grid.add_row(head)
        grid.add_row(Text(self._figures()))
        return grid

    def _bundle(self) -> dict[str, str]:
        return {"text/plain": f"{self._title()}  {self._figures()}"}

    def _summary(self, result: Result) -> str:
        lines = [f"trackstop: {result.message} ({result.reason})"]
        if result.best_value is not None:
            best = f"{self._started.monitor} {result.best_value:.6g} at epoch {result.best_epoch}"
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
