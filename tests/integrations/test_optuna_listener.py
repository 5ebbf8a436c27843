"""The Optuna listener, in real studies."""

import optuna
import pytest
import torch
from integrations.reading import ending
from optuna.trial import TrialState

import trackstop as ts
from trackstop.integrations.optuna import OptunaListener

CURVES = [[0.9, 0.5, 0.6], [0.9, 2.0, 0.1]] * 2


def train(trial, curve, **options):
    model = torch.nn.Linear(2, 1)
    with ts.track(model, listeners=OptunaListener(trial), progress=False, **options) as run:
        for epoch in run.epochs(len(curve)):
            model(torch.ones(2, 2))
            run.check(val_loss=curve[epoch])
    return run.result.best_value


def study(**options):
    return optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1.0), **options)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_trials_are_child_runs_and_a_pruned_one_is_pruned_on_both_sides(client, name, n_jobs):
    parent = client.create_run(client.create_experiment(name)).info.run_id
    options = {"run_id": parent, "nested": True, "register": name}
    (sweep := study()).optimize(lambda t: train(t, CURVES[t.number], **options), 4, n_jobs=n_jobs)

    assert [trial.state for trial in sweep.trials] == [TrialState.COMPLETE, TrialState.PRUNED] * 2
    assert sweep.trials[1].intermediate_values == {0: 0.9, 1: 2.0}
    assert sweep.best_value == 0.5
    ids = [trial.user_attrs["trackstop.run_id"] for trial in sweep.trials]
    endings = [("FINISHED", "completed"), ("FINISHED", "pruned")] * 2
    assert [ending(client, run_id) for run_id in ids] == endings
    assert {client.get_run(run_id).data.tags["mlflow.parentRunId"] for run_id in ids} == {parent}
    registered = {version.run_id for version in client.search_model_versions(f"name='{name}'")}
    assert registered == {ids[0], ids[2]}


@pytest.mark.parametrize(
    ("error", "state", "reason"),
    [(optuna.TrialPruned, TrialState.PRUNED, "pruned"), (KeyError, TrialState.FAIL, "error")],
)
def test_an_objective_that_raises_keeps_its_meaning(tmp_path, error, state, reason):
    def objective(trial):
        options = {"offline": True, "directory": tmp_path, "listeners": OptunaListener(trial)}
        with ts.track(torch.nn.Linear(2, 1), **options):
            raise error

    (sweep := study()).optimize(objective, 1, catch=KeyError)
    assert (sweep.trials[0].state, sweep.trials[0].user_attrs["trackstop.reason"]) == (
        state,
        reason,
    )


def test_neither_an_ignored_check_nor_one_that_ends_the_run_anyway_is_pruned(tmp_path):
    options = {"ignore_first": 1, "stop": ts.EarlyStopping(1), "offline": True}
    assert train(study().ask(), [5.0, 0.5, 5.0], directory=tmp_path, **options) == 0.5


def test_every_fold_is_reported_at_steps_that_other_trials_share(tmp_path):
    def objective(trial):
        options = {"offline": True, "directory": tmp_path, "stop": ts.EarlyStopping(1)}
        return sum(train(trial, fold, **options) for fold in ([0.5, 0.6, 0.1], [0.4], [2.0]))

    (sweep := study()).optimize(objective, 1)
    (trial,) = sweep.trials
    assert trial.intermediate_values == {0: 0.5, 1: 0.6, 3: 0.4, 4: 2.0}
    assert (trial.state, len(trial.user_attrs["trackstop.run_ids"])) == (TrialState.PRUNED, 3)


def test_the_winner_can_be_trained_again(tmp_path):
    assert train(optuna.trial.FixedTrial({}), CURVES[1], offline=True, directory=tmp_path) == 0.1


def test_a_study_that_would_prune_the_best_trials_is_refused(tmp_path):
    with pytest.raises(ValueError, match="direction='maximize'"):
        train(study(direction="maximize").ask(), CURVES[0], offline=True, directory=tmp_path)
    with pytest.raises(ValueError, match="one objective"):
        OptunaListener(study(directions=["minimize"] * 2).ask())
