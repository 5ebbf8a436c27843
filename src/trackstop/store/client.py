"""MLflow's client, with a run's artifacts read straight from their store."""

from typing import Any

from mlflow import MlflowClient
from mlflow.entities import FileInfo

from trackstop.compat.mlflow import artifact_repository


class Client(MlflowClient):
    """MLflow's own calls also look among the logged models, which a server before 3 lacks."""

    def __init__(self, tracking_uri: str) -> None:
        super().__init__(tracking_uri)
        self._repositories: dict[str, Any] = {}

    def list_artifacts(self, run_id: str, path: str | None = None) -> list[FileInfo]:
        if (repository := self._repository(run_id)) is None:
            return super().list_artifacts(run_id, path)
        return list(repository.list_artifacts(path))

    def download_artifacts(self, run_id: str, path: str, dst_path: str | None = None) -> str:
        if (repository := self._repository(run_id)) is None:
            return super().download_artifacts(run_id, path, dst_path)
        return str(repository.download_artifacts(path, dst_path))

    def _repository(self, run_id: str) -> Any:
        if run_id not in self._repositories:
            location = self.get_run(run_id).info.artifact_uri
            consequence = "artifacts cannot be read from a server before MLflow 3"
            self._repositories[run_id] = artifact_repository(
                location, self.tracking_uri, consequence
            )
        return self._repositories[run_id]
