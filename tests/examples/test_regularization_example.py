"""examples/regularization.py, which also takes every regularizer through a tracked run."""

import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "regularization.py"


def test_every_regularizer_gets_a_row_and_a_run(client, name, capsys):
    example = runpy.run_path(str(SCRIPT))
    example["main"](["--experiment", name, "--epochs", "6", "--hidden", "32"])
    rows = capsys.readouterr().out.splitlines()[-6:]
    assert [row[:12].strip() for row in rows] == list(example["REGULARIZERS"])

    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    found = {run.info.run_name: run.data.metrics for run in runs}
    assert len({metrics["test_loss"] for metrics in found.values()}) == 6
    assert "penalty" not in found["none"]
    assert found["L2"]["penalty"] > 0 == found["max-norm"]["penalty"]
    assert found["L1"]["zero_share"] > 0 == found["L2"]["zero_share"]
