"""`Register` refuses a wrong option when it is given."""

import numpy as np
import pytest

from trackstop.packaging.options import Register


@pytest.mark.parametrize(
    "options",
    [
        {"name": "a/b"},
        {"name": " "},
        {"format": "onnx"},
        {"example": "a sentence"},
        {"example": [np.zeros(2), np.zeros(2)]},
        {"example": {"x": 1}},
        {"requirements": "timm"},
        {"requirements": ["timm\n--index-url elsewhere"]},
        {"code_paths": ["no/such/file.py"]},
        {"code_paths": "."},
        {"store_example": "yes"},
    ],
)
def test_a_wrong_option_is_named_with_its_fix(options):
    with pytest.raises(ValueError, match=rf"(?s)^{next(iter(options))}=.* is not valid: pass "):
        Register(**{"name": "model", **options})


def test_code_paths_survive_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layers.py").touch()
    assert Register("model", code_paths=["layers.py"]).code_paths == (str(tmp_path / "layers.py"),)


def test_the_example_stays_out_of_the_repr():
    assert "7" not in repr(Register("model", np.full(3, 7)))


@pytest.mark.parametrize("name", ["net?", "a\tb", "net\n"])
def test_a_name_that_no_uri_can_hold_is_refused(name):
    with pytest.raises(ValueError, match="URI"):
        Register(name)
