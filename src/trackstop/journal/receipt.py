"""How far a journal has been delivered, and what MLflow made of it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trackstop.errors import TrackstopError
from trackstop.journal.records import FORMAT, require_format, seal
from trackstop.system.files import replacing


@dataclass
class Receipt:
    """The shipper's notes on one run. It alone remains once a finished run is delivered.

    Attributes:
        tracking_uri: The store that the rest refers to, without credentials.
        experiment_id: The experiment there.
        run_id: The run there.
        adopted: Whether that run is the user's own, which trackstop leaves open.
        offset: Every record before this byte of the journal has been delivered.
        seal: The checksum of the journal just before `offset`.
        attempts: How often each thing that cannot safely be created twice has been asked for.
        outcome: For the latest ending: `version`, `checkpoint`, `note`.
        history: The journal's summary, once its ending has been delivered.
    """

    format: int = FORMAT
    tracking_uri: str | None = None
    experiment_id: str | None = None
    run_id: str | None = None
    adopted: bool = False
    offset: int = 0
    seal: int | None = None
    attempts: dict[str, int] = field(default_factory=dict)
    outcome: dict[str, Any] = field(default_factory=dict)
    history: dict[str, Any] | None = None

    @classmethod
    def load(cls, path: Path) -> "Receipt":
        """Read a receipt; an empty one if nothing has been delivered."""
        if not path.exists():
            return cls()
        try:
            data = json.loads(path.read_bytes())
            require_format(data["format"], path)
            return cls(**data)
        except (ValueError, KeyError, TypeError):
            raise TrackstopError(
                f"{path} is damaged. Delete it: the run is then found again and sent in full."
            ) from None

    def delivered(self, journal: Path) -> int:
        """The bytes of `journal` that need not be sent again.

        None of them, if it is not the file that `offset` was counted in: a power cut can shorten
        a journal, and a later copy from another machine can replace it.
        """
        same = self.offset <= journal.stat().st_size
        return self.offset if same and self.seal in (None, seal(journal, self.offset)) else 0

    def save(self, path: Path) -> None:
        """Replace the file atomically."""
        with replacing(path) as draft:
            draft.write_text(json.dumps(vars(self)))
