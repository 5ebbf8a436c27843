"""One observer reports the model's calls to every subscriber, and leaves nothing behind."""

import copy
import pickle

import torch
from torch import nn

from trackstop.model.observer import CallObserver

X = torch.ones(2, 4)


class Subscriber:
    def __init__(self, wants_training_calls=True):
        self.wants_training_calls = wants_training_calls
        self.calls = []

    def on_call(self, call):
        self.calls.append(call)


def hook_tables(model):
    tables = [v for m in model.modules() for k, v in vars(m).items() if "_hooks" in k]
    return [(dict(table), dict(vars(table))) for table in tables]


def test_there_is_no_hook_without_a_subscriber_or_after_close():
    model = nn.Sequential(nn.Linear(4, 4))
    before = hook_tables(model)
    observer = CallObserver(model)
    assert hook_tables(model) == before
    observer.subscribe_to_inputs(Subscriber())
    observer.subscribe_to_outputs([model, model[0]], print)
    assert hook_tables(model) != before
    observer.close()
    observer.close()
    assert hook_tables(model) == before


def test_subscribers_share_one_hook_and_get_the_calls_that_they_want():
    model, everything, validation = nn.Linear(4, 4), Subscriber(), Subscriber(False)
    observer = CallObserver(model)
    observer.subscribe_to_inputs(everything)
    observer.subscribe_to_inputs(validation)
    model(X)
    with torch.no_grad():
        model(X)
    model.eval()(input=X)
    assert len(model._forward_pre_hooks) == 1
    assert [call.training for call in everything.calls] == [True, False, False]
    assert [list(call.kwargs) for call in validation.calls] == [[], ["input"]]


def test_inputs_are_seen_before_the_users_hooks_change_them():
    model, subscriber = nn.Linear(4, 4), Subscriber()
    model.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    CallObserver(model).subscribe_to_inputs(subscriber)
    model(X)
    assert subscriber.calls[0].args[0] is X


def test_outputs_are_reported_until_the_subscription_ends():
    model, outputs = nn.Linear(4, 4), []
    unsubscribe = CallObserver(model).subscribe_to_outputs([model], outputs.append)
    first = model(X)
    unsubscribe()
    model(X)
    assert len(outputs) == 1 and outputs[0] is first


def test_copies_carry_neither_kind_of_hook():
    model = nn.Linear(4, 4)
    before = hook_tables(model)
    observer = CallObserver(model)
    observer.subscribe_to_inputs(Subscriber())
    observer.subscribe_to_outputs([model], print)
    assert hook_tables(copy.deepcopy(model)) == before
    assert b"trackstop" not in pickle.dumps(model)


def test_a_call_inside_compiled_code_is_reported_once_on_request():
    model, subscriber = nn.Linear(4, 4), Subscriber()
    observer = CallObserver(model)
    observer.subscribe_to_inputs(subscriber)
    torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(X)
    assert not subscriber.calls
    observer.report_compiled_calls()
    observer.close()
    assert [(call.training, call.compiled) for call in subscriber.calls] == [(True, True)]
