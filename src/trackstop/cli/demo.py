"""`trackstop demo`."""

import click

from trackstop.cli import options
from trackstop.store.uris import resolve_uri


@click.command()
@options.tracking_uri
def demo(tracking_uri: str | None) -> None:
    """Train four small networks on digits, compare them, and promote and load the best."""
    from trackstop.cli import demo_training as demo

    uri = resolve_uri(tracking_uri)
    outcomes = {name: demo.train(name, config, uri) for name, config in demo.CONFIGS.items()}
    _step("The same training with patience 7, and with average=ts.Average() and patience 2")
    for name in (demo.PLAIN, demo.AVERAGED):
        outcome = outcomes[name]
        click.echo(f"{name:<8}  {outcome.epochs} epochs, test loss {outcome.test_loss:.4f}")
    click.echo(
        "This is one seed, at a high and constant rate. The gain in loss is usually smaller,\n"
        "and a decaying rate gains as much, in more epochs. See docs/averaging.md."
    )

    from trackstop.cli import rankings
    from trackstop.registry.promote import promote
    from trackstop.reports.compare import make_comparison

    _step(f"trackstop compare {demo.NAME}")
    rankings.show(make_comparison(demo.NAME, tracking_uri=uri))
    _step(f"trackstop promote {demo.NAME}")
    click.echo(promote(demo.NAME, tracking_uri=uri).reason)
    _step(f'In a new process: mlflow.pyfunc.load_model("{demo.CHAMPION}")')
    click.echo(f"Test accuracy: {demo.champion_accuracy(uri):.1%}, on images that chose nothing.")
    store = " with the same --tracking-uri" if tracking_uri else ""
    click.echo(f"\nTo see the runs in MLflow: trackstop ui {demo.NAME}{store}")


def _step(title: str) -> None:
    click.secho(f"\n> {title}", bold=True)
