"""examples/nightly_promotion.py, which also promotes real packages by `evaluate`."""

import runpy
from pathlib import Path

from trackstop.registry.history import history
from trackstop.registry.versions import Versions

SCRIPT = Path(__file__).parents[2] / "examples" / "nightly_promotion.py"


def test_bad_exports_and_a_rerun_never_make_the_champion_worse(client, name):
    name += ".v2"
    arguments = ["--name", name, "--nights", "5", "--rollback", "3"]
    nights = runpy.run_path(str(SCRIPT))["main"](arguments)
    assert [night.outcome.promoted for night in nights] == [True, False, True, False, True]
    assert all(night.after <= night.before and not night.undone_by_rerun for night in nights)
    moves = history(name)
    assert list(moves["what"]) == ["promote", "promote", "rollback", "promote"]
    assert list(moves["version"]) == [1, 3, 1, 5]

    newest, *_, oldest = Versions(client, name).all
    assert (oldest.aliases_then, newest.aliases_then) == ({}, {"champion": 1})
    assert client.get_logged_model(newest.model_id).name == name.replace(".", "_")
