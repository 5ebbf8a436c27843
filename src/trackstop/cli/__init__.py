"""The command line: a thin layer over the library. Commands import it only when they run."""

from typing import Any

import click

from trackstop.cli.clean import clean
from trackstop.cli.compare import compare
from trackstop.cli.demo import demo
from trackstop.cli.doctor import doctor
from trackstop.cli.history import history
from trackstop.cli.promote import promote, rollback
from trackstop.cli.replay import replay
from trackstop.cli.sync import sync
from trackstop.cli.ui import ui
from trackstop.errors import TrackstopError
from trackstop.store.uris import redact


class _Commands(click.Group):
    """Shows the errors that name their own fix as one message, with exit code 1."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (TrackstopError, ValueError, OSError) as error:
            raise click.ClickException(redact(str(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="trackstop")
def main() -> None:
    """Early stopping for PyTorch, with the best model registered in MLflow."""


main.add_command(clean)
main.add_command(compare)
main.add_command(demo)
main.add_command(doctor)
main.add_command(history)
main.add_command(promote)
main.add_command(replay)
main.add_command(rollback)
main.add_command(sync)
main.add_command(ui)
