"""Resuming other people's optimizers."""

import contextlib

import pytest
import torch
from support.optimizers import WRAPPERS, wrapped
from support.scripted import assert_same

import trackstop as ts


def trained(offline, wrap, key=None, crash_at=None, in_state=False):
    model, _, optimizer, train_step = wrapped(wrap)
    given = {"optimizer": optimizer, "decay": ts.ExponentialDecay(0.5)}
    given = {"state": optimizer} if in_state else given
    with contextlib.suppress(KeyError), ts.track(model, resume=key, **given, **offline) as run:
        for epoch in run.epochs(4):
            if epoch == crash_at:
                raise KeyError
            train_step()
            train_step()
            run.check(val_loss=-epoch)
    return model


@pytest.mark.parametrize(
    ("wrap", "in_state"), [*((wrap, False) for wrap in WRAPPERS), (WRAPPERS[0], True)]
)
def test_a_resume_is_bit_identical_whatever_wraps_the_optimizer(offline, wrap, in_state):
    trained(offline, wrap, "wrapped", crash_at=2, in_state=in_state)
    resumed = trained(offline, wrap, "wrapped", in_state=in_state)
    assert_same(resumed, trained(offline, wrap, in_state=in_state).state_dict())


def test_a_resume_fills_the_tensors_that_a_graph_has_captured(offline):
    def momentum_at_start(crash):
        model, optimizer, _, train_step = wrapped(lambda inner: inner)
        train_step()
        captured = optimizer.state[model.weight]["momentum_buffer"]
        with (
            contextlib.suppress(KeyError),
            ts.track(model, optimizer, resume="k", **offline) as run,
        ):
            for epoch in run.epochs(2):
                assert optimizer.state[model.weight]["momentum_buffer"] is captured
                if epoch == 1:
                    seen = captured.clone()
                    if crash:
                        raise KeyError
                train_step()
                run.check(val_loss=1)
        return seen

    assert torch.equal(momentum_at_start(crash=True), momentum_at_start(crash=False))


def test_the_first_fsdp_is_refused():
    class FullyShardedDataParallel(torch.nn.Sequential):
        """Known by its name, since the real one needs a process group."""

    with pytest.raises(ValueError, match="fully_shard"):
        ts.track(torch.nn.Sequential(FullyShardedDataParallel()))
