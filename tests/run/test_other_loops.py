"""Loops unlike the examples, as users write them."""

import copy
import os
import pty
import subprocess
import sys
import textwrap

import mlflow
import numpy as np
import pytest
import torch
from support.scripted import assert_same, play, small_model, values_of, warnings_in
from support.servers import wait_for
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trackstop as ts
from trackstop.shipper.processes import underway

X = torch.randn(32, 3, generator=torch.Generator().manual_seed(0))


def assert_serves(result, model, x=X):
    served = mlflow.pyfunc.load_model(result.model_uri).predict(x[:5].numpy())
    np.testing.assert_allclose(served, model.eval()(x[:5]).detach(), atol=1e-5)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def test_a_gan_with_two_optimizers_resumes_and_registers_its_generator(client, name, caplog):
    def train(fail_at, key):
        torch.manual_seed(0)
        generator, critic = nn.Linear(3, 3), nn.Linear(3, 1)
        g, d = (
            torch.optim.Adam(generator.parameters(), 0.1),
            torch.optim.SGD(critic.parameters(), 0.2),
        )
        options = {
            "monitor": "gap",
            "mode": "min",
            "register": name,
            "resume": key,
            "state": critic,
        }
        with ts.track(
            generator, [g, d], experiment=name, decay=ts.ExponentialDecay(0.5), **options
        ) as run:
            for epoch in run.epochs(3):
                step(d, critic(generator(torch.randn(8, 3)).detach()).mean() - critic(X).mean())
                step(g, -critic(generator(torch.randn(8, 3))).mean())
                if epoch == fail_at:
                    raise InterruptedError
                run.check(gap=(generator(X).mean() - X.mean()).abs())
        return run.result, generator, critic

    with pytest.raises(InterruptedError):
        train(2, "broken")
    (result, generator, critic), (_, _, unbroken) = train(None, "broken"), train(None, "whole")
    assert_same(critic, unbroken.state_dict())
    assert values_of(client, result.run_id, "lr/1") == [0.2, 0.1, 0.05]
    assert_serves(result, generator)
    assert not warnings_in(caplog)


def test_steps_with_mixed_precision_and_accumulation(client, name, caplog):
    model, scaler = small_model(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    options = {
        "decay": ts.LinearWarmup(10),
        "regularize": ts.L2(1e-3),
        "stop": ts.Threshold(target=0),
    }
    with ts.track(
        model, optimizer, experiment=name, register=name, state=scaler, resume="k", **options
    ) as run:
        for number in range(1, 1000):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model.train()(X).square().mean()
            scaler.scale(loss / 2).backward()
            run.log(train_loss=loss, step=number)
            if number % 2 == 0:
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            if number % 10 == 0:
                with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                    model.eval()(X)
                if run.check(val_loss=30 - number).should_stop:
                    break
    assert values_of(client, run.result.run_id, "lr") == [0.005, 0.01, 0.01]
    assert len(values_of(client, run.result.run_id, "penalty")) == 3
    assert_serves(run.result, model)
    assert not warnings_in(caplog)


def test_an_ema_copy_is_the_model_to_keep(client, name, caplog):
    model = small_model()
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True).eval()
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    with ts.track(ema, optimizer, experiment=name, register=name, resume="k", state=model) as run:
        for epoch in run.epochs(3):
            step(optimizer, model(X).square().mean())
            ema.update_parameters(model)
            ema(X)
            seen.append(copy.deepcopy(ema.state_dict()))
            run.check(val_loss=[0.5, 0.4, 0.6][epoch])
    assert_same(ema, seen[1])
    assert_serves(run.result, ema)
    assert not warnings_in(caplog)


def test_a_resume_that_would_lose_the_trained_weights_is_refused(offline):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(ValueError, match="state="):
        ts.track(AveragedModel(model), optimizer, resume="key", **offline)


def test_folds_are_children_that_are_not_ranked_against_each_other(client, name):
    with mlflow.start_run(experiment_id=client.create_experiment(name)):
        for fold, value in enumerate([0.3, 0.1]):
            play([value], nested=True, dataset=f"fold-{fold}", name=f"fold-{fold}")
    table = ts.compare(name)
    assert dict(zip(table["dataset"], table["best_value"], strict=True)) == {
        "fold-0": 0.3,
        "fold-1": 0.1,
    }


def test_a_hopeless_run_is_pruned_once_its_siblings_arrive(client, name):
    for number in range(8):
        play([1 / (1 + epoch) + number / 100 for epoch in range(30)], experiment=name)
    with ts.track(small_model(), experiment=name, stop=ts.Prune(), register=name) as run:
        wait_for(lambda: any(shipment.siblings for shipment in underway()))
        epochs = [run.check(val_loss=5.0) for _ in run.epochs(30)]
    assert (run.result.reason, run.result.version) == ("pruned", None)
    assert len(epochs) < 15


def test_a_terminal_gets_a_live_display_and_a_pipe_keeps_its_output(tmp_path):
    source = """
        import sys, time, torch, trackstop as ts
        model = torch.nn.Linear(1, 1)
        options = dict(name="[bold]x", offline=True, directory=sys.argv[1])
        options["stop"] = ts.EarlyStopping(3)
        with ts.track(model, torch.optim.SGD(model.parameters(), 0.1), **options) as run:
            for epoch in run.epochs(9):
                print("mine", epoch)
                run.check(val_loss=0.5)
    """
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", textwrap.dedent(source), tmp_path]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=theirs, env=environment, text=True
    )
    os.close(theirs)
    screen = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert done.stdout == "".join(f"mine {epoch}\n" for epoch in range(4))
    for expected in ("[bold]x epoch 3 (4/9)", "━", "patience 3/3  lr 0.1", "trackstop sync"):
        assert expected in screen


def test_a_notebook_cell_is_interrupted_and_run_again(client, name, home):
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel(cwd=str(home))
    cell = f"""
with ts.track(model, optimizer, experiment={name!r}, register={name!r}, resume="cell",
              decay=ts.ExponentialDecay(0.5)) as run:
    for epoch in run.epochs(5):
        if epoch == 2 and pause:
            print("waiting", flush=True)
            time.sleep(100)
        run.check(val_loss=model.eval()(torch.ones(2, 3)).sum() * 0 + 1 / (1 + epoch))
"""
    shown = []

    def execute(code):
        def hear(message):
            shown.append(str(message["content"].get("data", "")))
            if "waiting" in message["content"].get("text", ""):
                manager.interrupt_kernel()

        reply = kernel.execute_interactive(code, output_hook=hear, timeout=120)["content"]
        return reply.get("ename", reply["status"])

    try:
        execute("import time, torch, trackstop as ts; pause = True")
        execute(
            "model = torch.nn.Linear(3, 1); optimizer = torch.optim.SGD(model.parameters(), 1.0)"
        )
        assert execute(cell) == "KeyboardInterrupt"
        assert execute("pause = False" + cell) == "ok"
        assert execute(cell + "assert run.result.version == 1") == "ok"
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()
    (run,) = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    assert values_of(client, run.info.run_id, "lr") == [1, 0.5, 0.25, 0.125, 0.0625]
    assert run.info.status == "FINISHED"
    assert any("epoch 4 (5/5)  val_loss 0.2" in text for text in shown)
