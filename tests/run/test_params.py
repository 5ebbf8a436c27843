"""Flattening params, and masking the secrets among them."""

from collections import UserList, namedtuple
from dataclasses import dataclass, field

import pydantic
import pytest

from trackstop.run.params import flatten

SECRET = "api_key apiKey hf_token HF_TOKEN token auth_token password db.password client_secret"
SECRET += " aws_secret_access_key wandb_key credentials.user use_auth_token push_to_hub_token"
HARMLESS = "tokenizer max_tokens pad_token eos_token token_type num_tokens key keys sort_key"
HARMLESS += " pad_token_id monkey author passes key_dim secretary"


@pytest.mark.parametrize("key", SECRET.split())
def test_a_secret_is_masked(key):
    assert flatten("params", {key: "hunter2"}) == {key: "***"}


@pytest.mark.parametrize("key", HARMLESS.split())
def test_a_harmless_name_is_not(key):
    assert flatten("params", {key: "plain"}) == {key: "plain"}


def test_secrets_inside_values_are_masked():
    params = {"db": "postgresql://ann:hunter2@db/x", "sinks": [{"token": "hunter2"}]}
    flat = flatten("params", params | {"argv": ["--t", "hf_" + "hunter2" * 5]})
    assert "hunter2" not in str(flat)
    assert flat["db"] == "postgresql://db/x"


def test_nested_settings_flatten_the_same_in_every_process():
    @dataclass
    class Config:
        net: dict = field(default_factory=lambda: {"sizes": (1, 2), "kinds": {"b", "a"}})
        act: object = flatten

    assert flatten("params", Config()) == {
        "net.sizes": "(1, 2)",
        "net.kinds": "['a', 'b']",
        "act": "<function flatten>",
    }


def test_distinct_keys_stay_distinct():
    assert sorted(flatten("params", {"a.b": 1, "a": {"b": 2}}).values()) == ["1", "2"]


def test_secrets_inside_objects_and_command_lines_are_masked():
    class Settings(pydantic.BaseModel):
        api_key: str = "hunter2"
        hidden: int = 4

    class Opaque:
        def __repr__(self):
            return "Opaque(inner=Login(password='hunter2 too'), pad_token='<pad>', token=None)"

    params = {"cfg": Settings(), "login": namedtuple("Login", "secret")("hunter2"), "o": Opaque()}
    params |= {
        "argv": ["--fast", "--api-key", "hunter2"],
        "line": "go --token hunter2 --pwd=hunter2",
    }
    flat = flatten("params", params | {"items": UserList([{"token": "hunter2"}])})
    assert "hunter2" not in str(flat)
    assert flat["cfg.hidden"] == "4"
    assert flat["o"] == "Opaque(inner=Login(password=***), pad_token='<pad>', token=None)"
