"""The records of a journal. docs/formats.md describes them, and how they may grow."""

import time
import uuid
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import force_setattr

from trackstop.controllers.combined import Best
from trackstop.controllers.comparison import Mode
from trackstop.errors import TrackstopError
from trackstop.store.changes import Changes

FORMAT = 2

_LOCAL_UI = "http://127.0.0.1:5000"

Role = Literal["best", "top", "last", "state", "frozen", "model", "artifact"]
"""What an announced file is for. It decides when the file is uploaded, and where to."""

Unit = Literal["epochs", "steps"]
"""What a run's loop counts."""

Point = tuple[str, int, int, float]
"""A key, a step, a time in milliseconds, and a value."""


def now() -> int:
    """MLflow's clock: milliseconds since 1970."""
    return time.time_ns() // 1_000_000


def new_token() -> str:
    """A random name, by which something that was created in MLflow can be found again."""
    return uuid.uuid4().hex


def require_format(found: int, path: Path) -> None:
    """Refuse a stored file that a later release wrote."""
    if found > FORMAT:
        raise TrackstopError(
            f"{path} has format {found}, and this trackstop reads up to {FORMAT}: upgrade it."
        )


class Address(Struct, frozen=True):
    """Where a run is in MLflow.

    Attributes:
        tracking_uri: The store, without credentials.
        experiment_id: The experiment there.
        run_id: The run there; None until it has been created.
        adopted: Whether that run is the user's own, which trackstop leaves open.
    """

    tracking_uri: str | None = None
    experiment_id: str | None = None
    run_id: str | None = None
    adopted: bool = False

    def page(self) -> str:
        """The run's page: on its server, or else where `trackstop ui` serves by default."""
        uri = self.tracking_uri or ""
        site = uri.rstrip("/") if uri.startswith(("http://", "https://")) else _LOCAL_UI
        return f"{site}/#/experiments/{self.experiment_id}/runs/{self.run_id}"


class Saving(Struct, frozen=True):
    """How a copy of the checkpoints is kept in MLflow while the run trains.

    Attributes:
        every: Seconds between uploads; None for no copy.
        on_same_disk: Whether it is kept even where the artifacts lie on the folder's own disk.
        extend: Whether the last resume state stays when the run has finished.
    """

    every: float | None
    on_same_disk: bool = False
    extend: bool = False


class _Record(Struct, tag_field="kind", kw_only=True, frozen=True):
    """`time` is MLflow's timestamp too, so a point that is sent twice is the same point."""

    time: int = field(default_factory=now)


class Start(_Record, tag="start", kw_only=True, frozen=True):
    """The first record: what is trained, and where the run belongs.

    Attributes:
        tracking_uri: Without credentials; None for an offline run that named no store.
        has_rates: Whether checks have learning rates.
        siblings: The params that siblings must share; None if no rule looks at siblings.
        host_run: The user's own run, to log to or, if `nested`, under.
        host_is_taken: Whether an earlier training logs to that run, so that this goes under it.
        ends_host: Whether trackstop ends that run.
        continues: The MLflow run of a training that began in another folder.
        carried: The `History` of the run's earlier journal, which was delivered and deleted.
    """

    format: int = FORMAT
    token: str = field(default_factory=new_token)
    monitor: str
    mode: Mode
    tracking_uri: str | None = None
    experiment: str | None = None
    experiment_id: str | None = None
    name: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)
    dataset: str | None = None
    resume_key: str | None = None
    has_rates: bool = False
    siblings: list[str] | None = None
    host_run: str | None = None
    nested: bool = False
    host_is_taken: bool = False
    ends_host: bool = False
    continues: Address | None = None
    carried: dict[str, Any] | None = None
    saving: Saving | None = None

    @property
    def attempt(self) -> str:
        """The name of the run's first attempt."""
        return _attempt(self.time, self.token)


class Resume(_Record, tag="resume", frozen=True):
    """The run goes on for the `resumes`-th time. This cancels the ending before it."""

    resumes: int
    changed: Changes
    saving: Saving | None = None
    token: str = ""

    @property
    def attempt(self) -> str:
        """The name of this attempt, which no resume of a copy of the folder has."""
        return _attempt(self.time, self.token)


def _attempt(time: int, token: str) -> str:
    """Later attempts sort after earlier ones."""
    return f"{time:014}-{token[:8]}"


class EpochLimit(_Record, tag="epochs", frozen=True):
    """The limit given to `epochs` or `steps`, and the one before."""

    limit: int
    before: int | None
    unit: Unit = "epochs"


class Points(_Record, tag="points", frozen=True):
    """Values of `log`."""

    points: list[Point]


class RateChange(Struct, frozen=True):
    """The first group's rate went from `old` to `new`, in so many changes of one `cause`."""

    cause: str
    old: float
    new: float
    count: int


class Check(_Record, tag="check", frozen=True):
    """One validation: the fields of the `Checked` event, and the regularizers' figures.

    Attributes:
        step: Its place on the x axis, if the run counts steps. Otherwise that is `index`.
        rate_changes: Those since the check before, by cause; None if they were not recorded.
    """

    index: int
    epoch: int
    value: float
    metrics: dict[str, float]
    rates: tuple[float, ...]
    patience_counter: float
    best_value: float | None
    best_epoch: int | None
    best_metrics: dict[str, float]
    is_best: bool
    regularization: dict[str, float]
    rate_changes: list[RateChange] | None = None
    step: int | None = None
    best_step: int | None = None


class Summary(_Record, tag="summary", frozen=True):
    """Final figures."""

    metrics: dict[str, float]


class Params(_Record, tag="params", frozen=True):
    """Params that were logged after the start, and the limits among them that a resume changed."""

    params: dict[str, str]
    changed: Changes


class Tags(_Record, tag="tags", frozen=True):
    """Tags that were set after the start."""

    tags: dict[str, str]


class Dataset(_Record, tag="dataset", frozen=True):
    """An input of the run, with the fields of MLflow's dataset."""

    name: str
    digest: str
    source_type: str
    source: str
    schema: str | None = None
    profile: str | None = None
    tags: dict[str, str] = field(default_factory=dict)


class Artifact(Struct, frozen=True):
    """Files of the user's, whose names are their paths under `place`.

    Attributes:
        number: Higher than that of every earlier artifact of the run.
        first_row: For rows of a table, how many of the training's rows come before them.
        rows: How many they are.
        place: A folder among the run's artifacts; the root for a table.
    """

    number: int
    first_row: int | None = None
    rows: int = 0
    place: str = ""


class FileReady(_Record, tag="file", frozen=True):
    """A file, or several that belong together, is whole and will not change.

    Attributes:
        path: The folder that holds the files, within the run's.
        names: The files. A copy of the folder may gain others, such as `.DS_Store`.
        best: For the weights of a check, that check.
        artifact: For the role "artifact".
    """

    role: Role
    path: str
    names: list[str]
    checksum: str
    best: Best | None = None
    artifact: Artifact | None = None


class FileRemoved(_Record, tag="removed", frozen=True):
    """A file that was announced has been superseded, and is deleted."""

    path: str


class ModelToRegister(Struct, frozen=True):
    """The name to register the run's package under, its format, and the call that it serves."""

    name: str
    format: str
    served_call: str | None = None


class End(_Record, tag="end", frozen=True):
    """The block was left.

    Attributes:
        best: The check whose weights are on disk, whatever later checks have said.
        note: Why the model was packaged as code, or is not registered.
        fingerprint: A digest of the validation data.
    """

    reason: Any
    message: Any
    best: Best | None = None
    model: ModelToRegister | None = None
    note: str | None = None
    fingerprint: str | None = None
    token: str = field(default_factory=new_token)

    def __post_init__(self) -> None:
        # Both are text from here on. A listener's `Stopped` may hold anything, as may format 1.
        force_setattr(self, "reason", str(self.reason))
        force_setattr(self, "message", str(self.message))


Record = (
    Start
    | Resume
    | EpochLimit
    | Points
    | Check
    | Summary
    | Params
    | Tags
    | Dataset
    | FileReady
    | FileRemoved
    | End
)
