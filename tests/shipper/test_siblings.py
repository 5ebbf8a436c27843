import math

import pytest
from mlflow.entities import Metric, Param

from trackstop.shipper.worker.siblings import Siblings
from trackstop.store import names


class Watched:
    """The real client, counting requests, and failing histories on demand."""

    def __init__(self, client):
        self.client, self.histories, self.searches, self.fail = client, 0, 0, False

    def search_runs(self, **query):
        self.searches += 1
        return self.client.search_runs(**query)

    def get_metric_history(self, run_id, key):
        self.histories += 1
        if self.fail:
            raise ConnectionError
        return self.client.get_metric_history(run_id, key)


@pytest.fixture
def experiment(client, name):
    return client.create_experiment(name)


@pytest.fixture
def add(client, experiment):
    def add(values, monitor="val_loss", mode="min", dataset=None, **params):
        tags = {names.MONITOR: monitor, names.MODE: mode}
        tags |= {names.DATASET: dataset} if dataset else {}
        run_id = client.create_run(experiment, tags=tags).info.run_id
        points = [Metric(names.mlflow_key(monitor), v, 1, i) for i, v in enumerate(values)]
        client.log_batch(run_id, points, [Param(*each) for each in params.items()])
        return run_id

    return add


def follow(client, experiment, monitor="val_loss", dataset=None, **same):
    return Siblings(client, experiment, monitor=monitor, mode="min", dataset=dataset, same=same)


def news(siblings, own="own"):
    return {run_id: curve.values for run_id, curve in siblings.refresh(own).items()}


def test_only_comparable_runs_are_siblings(client, experiment, add):
    own, sibling = add([3.0], fold="1"), add([2.0, 1.0], fold="1")
    add([1.0], fold="2")
    add([1.0])
    add([], fold="1")
    add([1.0], mode="max", fold="1")
    add([1.0], monitor="test_loss", fold="1")
    add([1.0], dataset="v2", fold="1")
    assert news(follow(client, experiment, fold="1"), own) == {sibling: [2.0, 1.0]}


def test_quotes_in_names_stay_text(client, experiment, add):
    text = "it's \"a\" `b` \\ %' AND x = 'y"
    sibling = add([1.0], monitor=text, dataset=text, fold=text)
    add([2.0], monitor=text, dataset="it's", fold=text)
    assert news(follow(client, experiment, text, text, fold=text)) == {sibling: [1.0]}


def test_only_changes_are_fetched_and_returned(client, experiment, add):
    growing, still, doomed = add([2.0]), add([5.0]), add([7.0])
    watched = Watched(client)
    siblings = follow(watched, experiment)
    assert news(siblings) == {growing: [2.0], still: [5.0], doomed: [7.0]}
    assert news(siblings) == {}
    client.log_metric(growing, "val_loss", 2.0, step=1)
    client.delete_run(doomed)
    assert news(siblings) == {growing: [2.0, 2.0], doomed: []}
    assert news(follow(watched, experiment), "next") == {growing: [2.0, 2.0], still: [5.0]}
    assert watched.histories == 4


def test_gaps_infinity_and_rewritten_steps(client, experiment, add):
    run_id = add([3.0, math.inf, -math.inf])
    client.log_metric(run_id, "val_loss", 1.0, step=4)
    client.log_metric(run_id, "val_loss", 1.0, step=10**12)
    siblings = follow(client, experiment)
    assert str(news(siblings)[run_id]) == "[3.0, inf, -inf, nan, 1.0]"
    client.log_metric(run_id, "val_loss", 2.5, step=0)
    client.set_terminated(run_id)
    assert news(siblings)[run_id][0] == 2.5


def test_a_failed_refresh_loses_nothing(client, experiment, add):
    run_id, watched = add([1.0]), Watched(client)
    siblings = follow(watched, experiment)
    watched.fail = True
    with pytest.raises(ConnectionError):
        siblings.refresh("own")
    watched.fail = False
    assert news(siblings) == {run_id: [1.0]}


def test_a_large_experiment_is_listed_less_often(client, experiment, add, monkeypatch):
    monkeypatch.setattr("trackstop.shipper.worker.siblings._RUNS_PER_REFRESH", 1)
    add([1.0]), add([2.0])
    watched = Watched(client)
    siblings = follow(watched, experiment)
    assert [len(siblings.refresh("own")) for _ in range(6)] == [2, 0, 0, 0, 0, 0]
    assert watched.searches == 2


def test_a_run_that_counts_steps_comes_with_its_steps(client, experiment, add):
    run_id = add([])
    for step, value in [(0, 3.0), (2_000_000, 2.0)]:
        client.log_batch(run_id, [Metric("val_loss", value, 1, step), Metric("best_step", 0, 1, 0)])
    curve = follow(client, experiment).refresh("own")[run_id]
    assert (curve.steps, curve.values) == ([0, 2_000_000], [3.0, 2.0])
