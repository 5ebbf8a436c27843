"""What a run leaves behind."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Result:
    """The outcome of a run.

    Attributes:
        reason: Why training ended, such as "patience" or "completed".
        message: The same as a sentence.
        best_value: The monitor at the best check; None if no check was finite.
        best_epoch: The epoch of that check.
        best_metrics: Every metric of that check.
        run_id: The MLflow run; None until MLflow has been reached.
        model_uri: ``models:/<name>/<version>``; None if nothing was registered.
        version: The registered version.
        checkpoint: The best weights as safetensors: a path if the file is on this machine,
            else an MLflow artifact URI.
        synced: Whether MLflow has everything. If not, ``trackstop sync`` delivers the rest.
        tracking_uri: The store that holds the run, without credentials.
        note: How the model was packaged if not as pt2, or why it was not registered.
    """

    reason: str
    message: str
    best_value: float | None = None
    best_epoch: int | None = None
    best_metrics: Mapping[str, float] = field(default_factory=dict)
    run_id: str | None = None
    model_uri: str | None = None
    version: int | None = None
    checkpoint: str | None = None
    synced: bool = False
    tracking_uri: str | None = None
    note: str | None = None
