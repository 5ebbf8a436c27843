"""The methods of a run that record something other than a curve."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from trackstop.errors import TrackstopError
from trackstop.run.artifacts import contents
from trackstop.run.lifecycle import Lifecycle
from trackstop.run.values import Metrics, Value, merged, numbers

ArtifactPath = str | os.PathLike[str]


class Tracker:
    """The base of `Run`. Each method works in the block and after it, and keeps rank 0's data.

    In the block a call writes a local copy and returns. After it, the call waits for delivery as
    leaving the block does.
    """

    _lifecycle: Lifecycle | None = None

    def summary(self, mapping: Metrics | None = None, /, **metrics: Value) -> None:
        """Record final figures, given as for `log`, such as a test score.

        Example:
            >>> run.summary(test_accuracy=0.97)  # doctest: +SKIP
        """
        figures = {key: float(value) for key, value in numbers(merged(mapping, metrics)).items()}
        self._entered("summary").logbook.add_summary(figures)

    def log_artifact(self, path: ArtifactPath, artifact_path: ArtifactPath | None = None) -> None:
        """Store a file or a folder, as it is now, under its own name in `artifact_path`.

        Example:
            >>> run.log_artifact("tokenizer.json", "inputs")  # doctest: +SKIP
        """
        self._entered("log_artifact").logbook.add_copy(path, artifact_path)

    def log_figure(
        self, figure: object, file: ArtifactPath, *, save_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Store a Matplotlib or Plotly figure, in the format that `file` ends with.

        Example:
            >>> run.log_figure(figure, "plots/confusion.png")  # doctest: +SKIP
        """
        write = partial(contents.write_figure, figure, save_kwargs or {})
        self._entered("log_figure").logbook.add_file(file, write)

    def log_image(self, image: object, file: ArtifactPath) -> None:
        """Store a PIL image, an array with its channels last, or a tensor with its channels first.

        Integers run from 0 to 255 and floats from 0 to 1; other floats are stretched to fit.

        Example:
            >>> run.log_image(samples[0], f"samples/{epoch}.png")  # doctest: +SKIP
        """
        self._entered("log_image").logbook.add_file(file, partial(contents.write_image, image))

    def log_table(self, data: object, file: ArtifactPath) -> None:
        """Append a DataFrame, a mapping of columns or a list of rows to a .json or .parquet table.

        Cells may be PIL images. After a resume, the rows that are logged again replace the old.

        Example:
            >>> run.log_table({"prompt": prompts, "answer": answers}, "answers.json")
            ... # doctest: +SKIP
        """
        self._entered("log_table").logbook.add_rows(data, file)

    def log_text(self, text: str, file: ArtifactPath) -> None:
        """Store text.

        Example:
            >>> run.log_text(str(model), "model.txt")  # doctest: +SKIP
        """
        self._entered("log_text").logbook.add_file(file, partial(contents.write_text, text))

    def log_dict(self, data: object, file: ArtifactPath) -> None:
        """Store a mapping: as YAML if `file` ends with .yaml or .yml, else as JSON.

        Example:
            >>> run.log_dict({"labels": ["cat", "dog"]}, "labels.json")  # doctest: +SKIP
        """
        self._entered("log_dict").logbook.add_file(file, partial(contents.write_mapping, data))

    def log_params(self, mapping: object) -> None:
        """Add params, given as for `params=`.

        Raises:
            TrackstopError: The run has one of them with another value. None of them is added.

        Example:
            >>> run.log_params({"vocabulary": len(vocabulary)})  # doctest: +SKIP
        """
        self._entered("log_params").logbook.add_params(mapping)

    def set_tags(self, mapping: Mapping[str, object]) -> None:
        """Set tags, or change them.

        Example:
            >>> run.set_tags({"phase": "fine-tuning"})  # doctest: +SKIP
        """
        self._entered("set_tags").logbook.add_tags(mapping)

    @property
    def id(self) -> str | None:
        """The MLflow run, waited for up to `timeout`. None after that, offline, and on other ranks.

        Example:
            >>> run.id  # doctest: +SKIP
            '6f1c0d0e9a3b4c5d8e7f6a5b4c3d2e1f'
        """
        address = self._entered("id").address()
        return address.run_id if address else None

    @property
    def url(self) -> str | None:
        """The run's page in the MLflow UI, or None as for `id`.

        For a store that is no server, it is the page that `trackstop ui` serves by default.

        Example:
            >>> run.url  # doctest: +SKIP
            'http://127.0.0.1:5000/#/experiments/1/runs/6f1c0d0e9a3b4c5d8e7f6a5b4c3d2e1f'
        """
        address = self._entered("url").address()
        return address.page() if address else None

    def _entered(self, member: str) -> Lifecycle:
        if self._lifecycle is None:
            raise TrackstopError(f"Use run.{member} inside `with ts.track(...) as run:`, or after.")
        return self._lifecycle
