"""Flattening params, and masking the secrets among them."""

import json
import shutil
from collections import UserList, namedtuple
from dataclasses import dataclass, field
from pathlib import Path

import attrs
import pydantic
import pytest
from support.training import train

from trackstop.run.params import differences, flatten
from trackstop.store.changes import is_limit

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


class Plain:
    def __init__(self):
        self.hidden, self.password = 4, "hunter2"


class Positional(Plain):
    def __repr__(self):
        return f"Positional({self.hidden}, {self.password})"


class Slotted:
    __slots__ = ("hidden", "password")
    __init__, __repr__ = Plain.__init__, Positional.__repr__


@attrs.define
class Attrs:
    hidden: int = 4
    password: str = "hunter2"


@pytest.mark.parametrize("config", [Plain(), Positional(), Slotted(), Attrs()], ids=type)
def test_a_config_of_any_class_keeps_its_secret(config):
    assert flatten("params", config) == {"hidden": "4", "password": "***"}
    for params in ({"cfg": config}, {"cfgs": [[config], {"a": (config,)}]}):
        assert "hunter2" not in str(flatten("params", params))


def test_secrets_in_keys_pairs_and_nested_text_are_masked():
    params = {"https://ann:hunter2@host": 1, "pairs": [("password", "hunter2")]}
    flat = flatten("params", params | {"files": [1, "a: 1\npassword: my hunter2"]})
    assert flat == {
        "https://host": "1",
        "pairs": "[('password', '***')]",
        "files": "[1, 'a: 1\\npassword: ***']",
    }


def test_flattening_twice_changes_nothing():
    flat = flatten("params", {"hf_token": None, "top_token": 7, "sinks": [{"token": "hunter2"}]})
    assert flat == {"hf_token": "None", "top_token": "7", "sinks": "[{'token': '***'}]"}
    assert flatten("params", flat) == flat


def test_omegaconf_values_are_resolved_where_they_can_be():
    omegaconf = pytest.importorskip("omegaconf")
    written = {"lr": 0.1, "copy": "${lr}", "todo": "???", "net": {"job": "${hydra:job.name}"}}
    written |= {"sizes": ["${lr}", "${absent}", {"a": "???"}]}
    written |= {"db": {"password": "hunter2"}, "line": "login ${db.password}"}
    assert flatten("params", omegaconf.OmegaConf.create(written)) == {
        "lr": "0.1",
        "copy": "0.1",
        "todo": "???",
        "net.job": "${hydra:job.name}",
        "sizes": "[0.1, '${absent}', {'a': '???'}]",
        "db.password": "***",
        "line": "login ***",
    }


LIMITS = "epochs num_train_epochs max_steps max_iters num_train_steps total_steps n_iters"
LIMITS += " iterations trainer.max_steps max_train_steps num_training_steps SOLVER.MAX_ITER"
LIMITS += " decay.total_steps decay.total_iters"  # A schedule may be made longer.
NO_LIMITS = "warmup_steps eval_iters lr_decay_iters gradient_accumulation_steps num_warmup_steps"
NO_LIMITS += " steps_per_epoch save_steps num_inference_steps warmup.steps eval.iters lr"
NO_LIMITS += " warmup.total_steps optimizer.max_iter"


def test_only_limits_may_change():
    assert [key for key in f"{LIMITS} {NO_LIMITS}".split() if is_limit(key)] == LIMITS.split()


@pytest.mark.parametrize(
    ("key", "value", "stored"),  # As the first release stored them.
    [
        ("github_pat", "hunter2", "hunter2"),
        ("cfg", '{"password": "hunter2"}', '{"password": "hunter2"}'),
        ("cfg", Positional(), "Positional(4, hunter2)"),
        ("argv", ["--token", "hunter2", "-v"], "['--token', ***, '-v']"),
        ("trigger_token", "<cf>", "***"),
        ("line", "C(trigger_token='a b', jwt='hunter2')", "C(trigger_token=***, jwt='hunter2')"),
        ("data", "http://lake:8000/sets/imagenet@v2", "http://v2"),
        ("images", ["docker://reg:5000/a@sha256:b", "x"], "['docker://sha256:b', 'x']"),
    ],
)
def test_a_value_that_was_masked_the_old_way_has_not_changed(key, value, stored):
    assert differences({key: stored}, flatten("params", {key: value})) == {}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.1", "0.2"),
        ("http://lake/a@v2", "http://lake/b@v2"),
        ("http://v2", "http://lake:8000/a@v3"),
        ("go --token ***", "go --token *** --lr 2"),
    ],
)
def test_a_change_beside_a_mask_is_seen(old, new):
    assert differences({"a": old}, {"a": new}) == {"a": (old, new)}


def test_a_secret_that_was_stored_is_not_repeated_in_a_change():
    old = {"register.jwt": "hunter2", "stop.cfg": '{"secret": "hunter2", "n": 1}'}
    assert differences(old, {"stop.cfg": '{"secret": "***", "n": 2}'}) == {
        "register.jwt": ("***", None),
        "stop.cfg": ('{"secret": "***", "n": 1}', '{"secret": "***", "n": 2}'),
    }


def test_a_run_of_the_first_release_resumes_without_repeating_its_secret(tmp_path):
    runs = shutil.copytree(Path(__file__).parents[1] / "samples" / "format-1", tmp_path / "runs")
    (journal,) = runs.glob("key-*/journal.jsonl")
    first, rest = journal.read_text().split("\n", 1)
    start = json.loads(first)
    start["params"] |= {"github_pat": "hunter2", "trigger_token": "***", "data": "http://v2"}
    start["params"] |= {"max_iters": "5"}
    journal.write_text(f"{json.dumps(start)}\n{rest}")
    params = {"github_pat": "hunter2", "trigger_token": "<cf>", "data": "http://lake:80/a@v2"}
    options = {"experiment": "sample-unfinished", "resume": "key", "offline": True}
    train(params=params | {"max_iters": 9}, directory=runs, **options)
    later = journal.read_text().splitlines()[1:]
    (resume,) = [record for record in map(json.loads, later) if record["kind"] == "resume"]
    assert resume["changed"] == {"max_iters": ["5", "9"]}
    assert "hunter2" not in str(later)
