"""A registered model's versions: their scores, and which of them may be promoted."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from trackstop.errors import TrackstopError
from trackstop.store import names
from trackstop.store.connection import every
from trackstop.store.queries import Basis, experiment_ids, finite, matching

_RUNS_PER_REQUEST = 250


@dataclass(frozen=True)
class Score:
    """A best value, and what it measures."""

    value: float
    basis: Basis


@dataclass(frozen=True)
class Version:
    """A model version.

    Attributes:
        number: Its number in the registry.
        score: None unless trackstop registered it.
        run_id: The run that made it.
        ineligible_because: What rules it out without a look at its run, if anything.
    """

    number: int
    score: Score | None
    run_id: str
    ineligible_because: str | None

    @classmethod
    def of(cls, stored: ModelVersion) -> "Version":
        """Read a version from the registry's record."""
        basis, value = Basis.of(stored.tags), finite(stored.tags.get(names.BEST_VALUE))
        score = None if basis is None or value is None else Score(value, basis)
        reason = stored.tags.get(names.STOP_REASON)
        problem = None
        if score is None:
            problem = "it has no score, as trackstop did not register it"
        elif reason in names.INELIGIBLE:
            problem = f"its run ended as {reason!r}"
        elif stored.status != "READY":
            problem = f"its status is {stored.status}"
        elif not re.fullmatch(r"[\w-]+", stored.run_id or ""):  # It goes into a filter.
            problem = "it names no run"
        return cls(int(stored.version), score, stored.run_id or "", problem)

    @property
    def basis(self) -> Basis | None:
        """What its score measures."""
        return self.score.basis if self.score else None

    def __str__(self) -> str:
        score = f" ({self.score.basis.monitor} {self.score.value:.6g})" if self.score else ""
        return f"version {self.number}{score}"


class Versions:
    """The versions of one model. Lists and runs are fetched in bulk, and once."""

    def __init__(self, client: MlflowClient, name: str) -> None:
        self._client, self._name = client, name
        # For each run that was fetched: why its versions are not eligible, if they are not.
        self._run_problems: dict[str, str | None] = {}

    def find(self, number: int) -> Version | None:
        """The version as it is now; None if it never existed or was deleted."""
        try:
            return Version.of(self._client.get_model_version(self._name, str(number)))
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def get(self, number: int) -> Version:
        """The version, which has to exist."""
        if (version := self.find(number)) is None:
            raise TrackstopError(f"The model {self._name!r} has no version {number}.")
        return version

    @cached_property
    def ranked(self) -> list[Version]:
        """The scored versions; of those on one basis the best is first, and then the oldest."""
        found = every(
            self._client.search_model_versions, filter_string=matching("name", self._name)
        )
        versions = (Version.of(stored) for stored in found if stored.name == self._name)
        keyed = {(v.score.basis.order(v.score.value), v.number): v for v in versions if v.score}
        return [keyed[key] for key in sorted(keyed)]

    def why_ineligible(self, version: Version) -> str | None:
        """Why `version` may not be promoted; None if it may."""
        if version.ineligible_because:
            return version.ineligible_because
        self._fetch_runs([version])
        return self._run_problems[version.run_id]

    def first_eligible(self, versions: Iterable[Version]) -> Version | None:
        """The first of `versions` that is eligible."""
        candidates = (version for version in versions if not version.ineligible_because)
        while batch := list(islice(candidates, _RUNS_PER_REQUEST)):
            self._fetch_runs(batch)
            for version in batch:
                if self._run_problems[version.run_id] is None:
                    return version
        return None

    @cached_property
    def _experiments(self) -> list[str]:
        return experiment_ids(self._client)

    def _fetch_runs(self, versions: Iterable[Version]) -> None:
        ids = {version.run_id for version in versions} - self._run_problems.keys()
        if not ids:
            return
        self._run_problems |= dict.fromkeys(ids, "its run was deleted")
        listed = f"attributes.run_id IN ({','.join(map(repr, ids))})"
        search = self._client.search_runs
        for run in every(search, experiment_ids=self._experiments, filter_string=listed):
            self._run_problems[run.info.run_id] = _run_problem(run)


def _run_problem(run: Run) -> str | None:
    if run.info.status in ("FAILED", "KILLED"):
        return f"its run is {run.info.status}"
    reason = run.data.tags.get(names.STOP_REASON)
    return f"its run ended as {reason!r}" if reason in names.INELIGIBLE else None
