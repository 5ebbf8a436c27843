"""Reading back what MLflow holds."""


def series(client, run_id, key):
    return sorted((point.step, point.value) for point in client.get_metric_history(run_id, key))


def values(client, run_id, key):
    """A series of the checks, which must have exactly one point at each step."""
    points = series(client, run_id, key)
    assert [step for step, _ in points] == list(range(len(points)))
    return [round(value, 6) for _, value in points]


def runs_of(client, experiment):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def ending(client, run_id):
    run = client.get_run(run_id)
    return run.info.status, run.data.tags["trackstop.stop_reason"]
