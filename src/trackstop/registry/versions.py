"""A registered model's versions, as the registry lists them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import msgspec
from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from trackstop.errors import TrackstopError
from trackstop.store import names
from trackstop.store.queries import Basis, finite
from trackstop.store.registries import versions_of

# A version's tag: who held each of the model's aliases when the version was registered.
ALIASES_THEN = "trackstop.aliases_at_registration"

_REVIEW_KEY = re.compile(r"(?i)status|state|stage|review|approv|validat")
_REFUSALS = ("rejected", "archived", "denied", "declined", "failed")


@dataclass(frozen=True)
class Score:
    """A best value, what it measures, and a digest of the validation inputs if it is known."""

    value: float
    basis: Basis
    fingerprint: str | None = None

    @property
    def group(self) -> tuple[Basis, str | None]:
        """What scores share that are known to be comparable. A label outranks the fingerprint."""
        return self.basis, self.fingerprint if self.basis.dataset is None else None

    def is_comparable(self, other: "Score") -> bool:
        """Whether the two share a basis and, lacking a label, have no fingerprints that differ."""
        (basis, mine), (other_basis, theirs) = self.group, other.group
        return basis == other_basis and (mine is None or theirs is None or mine == theirs)


@dataclass(frozen=True)
class Version:
    """A model version.

    Attributes:
        number: Its number in the registry.
        score: None unless trackstop registered it.
        run_id: The run that made it; empty if it names none.
        created: When, in milliseconds.
        status: MLflow's status of its registration.
        stage: Its stage, for teams that use stages.
        source: Where its files came from.
        tags: All of its tags.
    """

    number: int
    score: Score | None
    run_id: str
    created: int
    status: str
    stage: str | None
    source: str
    tags: Mapping[str, str]

    @classmethod
    def of(cls, stored: ModelVersion) -> "Version":
        """Read a version from the registry's record."""
        tags = stored.tags
        basis, value = Basis.of(tags), finite(tags.get(names.BEST_VALUE))
        fingerprint = tags.get(names.FINGERPRINT) or None
        return cls(
            number=int(stored.version),
            score=None if basis is None or value is None else Score(value, basis, fingerprint),
            run_id=stored.run_id or "",
            created=stored.creation_timestamp or 0,
            status=stored.status,
            stage=stored.current_stage,
            source=stored.source or "",
            tags=tags,
        )

    @property
    def aliases_then(self) -> dict[str, int] | None:
        """Who held each alias when it was registered; None if that is unknown."""
        try:
            return msgspec.json.decode(self.tags[ALIASES_THEN], type=dict[str, int])
        except (KeyError, msgspec.DecodeError):
            return None

    @property
    def model_id(self) -> str | None:
        """The logged model that holds its files, if there is one."""
        in_source = re.search(r"(?:^models:|/models)/(m-\w+)(?:/artifacts)?/?$", self.source)
        return in_source[1] if in_source else self.tags.get(names.MODEL_ID)

    @property
    def refusal(self) -> str | None:
        """How a reviewer has archived or rejected it, if one has."""
        if self.stage == "Archived":
            return "it is archived"
        for key, text in self.tags.items():
            value = (text or "").strip().lower()
            is_verdict = value in _REFUSALS and _REVIEW_KEY.search(key)
            if is_verdict or (value == "true" and key.lower() in _REFUSALS):
                return f"it has the tag {key}={text}"
        return None

    def is_comparable(self, other: "Version") -> bool:
        """Whether the stored scores of the two may be compared."""
        return bool(self.score and other.score and self.score.is_comparable(other.score))

    def __str__(self) -> str:
        score = f" ({self.score.basis.monitor} {self.score.value:.6g})" if self.score else ""
        return f"version {self.number}{score}"


class Versions:
    """The versions of one model. They are listed in bulk, and once."""

    def __init__(self, client: MlflowClient, name: str) -> None:
        self.client, self.name = client, name

    def find(self, number: int) -> Version | None:
        """The version as it is now; None if it never existed or was deleted."""
        try:
            return Version.of(self.client.get_model_version(self.name, str(number)))
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def get(self, number: int) -> Version:
        """The version, which has to exist."""
        if (version := self.find(number)) is None:
            raise TrackstopError(f"The model {self.name!r} has no version {number}.")
        return version

    @cached_property
    def all(self) -> list[Version]:
        """Every version, the newest first."""
        found = {
            int(each.version): Version.of(each) for each in versions_of(self.client, self.name)
        }
        return [found[number] for number in sorted(found, reverse=True)]

    def is_unchanged(self, version: Version) -> bool:
        """Whether it still exists as its reviewers left it. If not, the list is fetched anew."""
        current = self.find(version.number)
        if current and current.refusal == version.refusal:
            return True
        vars(self).pop("all", None)
        return False


def best_first(versions: list[Version]) -> list[Version]:
    """The scored ones of `versions`; on one basis the best is first, and then the oldest."""
    keyed = {(v.score.basis.order(v.score.value), v.number): v for v in versions if v.score}
    return [keyed[key] for key in sorted(keyed)]
