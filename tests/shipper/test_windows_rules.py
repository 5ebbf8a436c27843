"""A team's usual work, where no open file can be deleted or replaced."""

import os
import sys
from pathlib import Path

import pytest
from support.scripted import python

pytestmark = pytest.mark.long

TESTS = Path(__file__).parents[1]
SOURCE = """
    import os, pathlib, sys, tempfile
    from support.life import assert_whole_life

    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/open", "w"):
        try:
            os.unlink(f"{folder}/open")
        except PermissionError:
            print("The rule holds.")
    name, uri, folder = sys.argv[1:]
    assert_whole_life(uri, name, name, pathlib.Path(folder))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the rule is imitated through /proc")
def test_runs_are_delivered_resumed_and_cleaned_up(server, name, tmp_path):
    places = [TESTS / "support" / "windows_rules", TESTS, os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, places))}
    done = python(SOURCE, name, server, tmp_path, env=env)
    assert (done.stdout, "trackstop:" in done.stderr) == ("The rule holds.\n", False), done.stderr
    assert len(list(tmp_path.glob("*/*/journal.jsonl"))) == 1  # That of the machine that failed.
