"""Finding the run of a resume key in MLflow, and waiting until nobody else holds it."""

import time

from mlflow import MlflowClient
from mlflow.entities import Run

from trackstop.errors import TrackstopError
from trackstop.journal import records
from trackstop.shipper.messages import Takeover
from trackstop.shipper.worker.context import JobContext
from trackstop.shipper.worker.holder import is_surely_gone
from trackstop.shipper.worker.translate import Translator
from trackstop.store import names
from trackstop.store.changes import Changes, differing, refused_changes
from trackstop.store.holders import BEAT_SECONDS, LEASE_SECONDS, Claim, current_claim
from trackstop.store.queries import matching

_MOST_RUNS = 200
# Another machine's clock may be wrong, so only a claim as old as this is trusted to be old.
_SURELY_OLD_SECONDS = 600
_LEAST_SILENCE_SECONDS = 3 * BEAT_SECONDS
_LONGEST_ENDING_SECONDS = 120


def has_finished(run: Run) -> bool:
    """Whether a run has an ending from which it is not resumed, and all of it has arrived."""
    claim, reason = current_claim(run.data.tags), run.data.tags.get(names.STOP_REASON)
    is_closed = run.info.status != "RUNNING" or (claim is not None and claim.phase == "over")
    return is_closed and reason is not None and reason not in names.CUT_SHORT


def runs_with_key(client: MlflowClient, experiment_id: str, key: str) -> list[Run]:
    """The runs of a resume key that have a holder, newest first."""
    query = matching(f"tags.`{names.RESUME_KEY}`", key)
    runs = client.search_runs([experiment_id], query, max_results=_MOST_RUNS)
    return [
        run
        for run in runs
        if run.data.tags.get(names.RESUME_KEY) == key and current_claim(run.data.tags)
    ]


def changes_from(run: Run, start: records.Start) -> Changes:
    """How the params and the dataset of `start` differ from those that the run has."""
    stored, tags = run.data.params, run.data.tags
    old, new = {"dataset=": str(tags.get(names.DATASET))}, {"dataset=": str(start.dataset)}
    for key, param in zip(start.params, Translator().params(start.params), strict=True):
        if param.key in stored:
            old[key] = stored[param.key]
        if param.key in stored or run.data.metrics:  # Params are sent before any metric.
            new[key] = param.value
    return differing(old, new)


def has_same_settings(run: Run, takeover: Takeover) -> bool:
    """Whether a resume could go on with the run."""
    return not refused_changes(changes_from(run, takeover.start), takeover.ignore)


class Watch:
    """Looks at one holder's claim again and again, to tell whether it is alive."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._claim: Claim | None = None
        self._began = self._silent_since = time.monotonic()
        self._age = 0.0
        self._has_told = False

    def is_free(self, run: Run) -> bool:
        """Whether the run's holder is gone; False while that is too early to say.

        Raises:
            TrackstopError: It is alive.
        """
        claim, now = current_claim(run.data.tags), time.monotonic()
        if claim is None or is_surely_gone(claim, self._context) or has_finished(run):
            return True
        if claim != self._claim:
            is_endless = now - self._began > _LONGEST_ENDING_SECONDS
            if self._claim and (claim.phase == "training" or is_endless):
                raise TrackstopError(
                    f"The run {run.info.run_id} of resume={run.data.tags[names.RESUME_KEY]!r} is "
                    "alive in another process or on another machine. Wait for it, end it, or give "
                    "this one another resume key."
                )
            self._claim, self._silent_since = claim, now
            self._age = max(0, (records.now() - claim.time) / 1000)
        needed = max(LEASE_SECONDS - self._age, _LEAST_SILENCE_SECONDS)
        if self._age > _SURELY_OLD_SECONDS or now - self._silent_since >= needed:
            return True
        if not self._has_told and now - self._began > 2 * BEAT_SECONDS:
            self._has_told = True
            self._context.notify(
                f"Waiting for the last holder of the run {run.info.run_id} to end."
            )
        return False
