"""How the best model is packaged, and the name that it is registered under."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, get_args

from trackstop.errors import require, require_choice
from trackstop.store.names import require_model_name

FormatName = Literal["pt2", "code"]


class Array(Protocol):
    """A tensor, a NumPy array, or anything else that NumPy can read."""

    def __array__(self) -> Any: ...


Example = Array | tuple[object, ...] | Mapping[str, object]
"""One batch: a single input, a tuple of positional inputs, or a dict of keyword inputs."""

_REQUIREMENT = re.compile(r"[A-Za-z0-9][\w.\-]*(?:[ \[(<>=!~;@][^\r\n]*)?")


@dataclass(frozen=True)
class Register:
    """Register the best model in MLflow's model registry.

    Pass it to `track` as ``register=``; a plain name is short for ``Register(name)``. When the run
    ends, the best weights are packaged as a model that loads without trackstop or your training
    source. The package is reloaded and compared with your model, and becomes a new version only
    if they agree.

    Args:
        name: The registered model's name.
        example: One batch of inputs, of any size: a tensor, a NumPy array, a tuple of positional
            inputs or a dict of keyword inputs. By default the first validation batch serves.
        format: ``"pt2"`` exports a graph, which needs none of your code; ``"code"`` bundles the
            code that ``forward`` uses; ``"auto"`` tries them in that order.
        requirements: pip requirements to add, each replacing a detected one of the same name.
            Code from a package named here is imported at load, never bundled.
        code_paths: Python files and packages to copy into the model, for modules of your own
            that ``forward`` imports as it runs.
        store_example: Store a few rows of the example as MLflow's input example. Off by
            default, because they are your data.

    Raises:
        ValueError: An option is not valid.

    Example:
        For a model that is never called as ``model(...)``, so that its inputs cannot be seen:

        >>> import numpy as np
        >>> import trackstop as ts
        >>> register = ts.Register("digits-mlp", example=np.zeros((1, 64), "float32"))
        >>> register.name, register.format
        ('digits-mlp', 'auto')

        Then train inside ``with ts.track(model, optimizer, register=register) as run:``, and
        load the result with ``mlflow.pyfunc.load_model(run.result.model_uri)``.
    """

    name: str
    example: Example | None = field(default=None, repr=False, compare=False)
    format: Literal["auto", FormatName] = "auto"
    _: KW_ONLY
    requirements: Sequence[str] = ()
    code_paths: Sequence[str | os.PathLike[str]] = ()
    store_example: bool = False

    def __post_init__(self) -> None:
        require_model_name("name", self.name)
        require_choice("format", self.format, ("auto", *get_args(FormatName)))
        require_choice("store_example", self.store_example, (True, False))
        if self.example is not None:
            ok = isinstance(self.example, tuple | Mapping) or hasattr(self.example, "__array__")
            expected = "a tensor, an array, a tuple of positional inputs or a dict of keyword ones"
            require(ok and _holds_array(self.example), "example", self.example, expected)
        ok = isinstance(self.requirements, list | tuple) and all(
            isinstance(line, str) and _REQUIREMENT.fullmatch(line) for line in self.requirements
        )
        require(ok, "requirements", self.requirements, "a list such as ['timm==1.0.9']")
        ok = isinstance(self.code_paths, list | tuple) and all(map(_is_code, self.code_paths))
        require(ok, "code_paths", self.code_paths, "a list of existing .py files and folders")
        object.__setattr__(self, "requirements", tuple(self.requirements))
        # Absolute, because the working directory may change before training ends.
        object.__setattr__(self, "code_paths", tuple(map(os.path.abspath, self.code_paths)))


def _holds_array(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_array, value))
    return hasattr(value, "__array__")


def _is_code(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    return Path(path).is_dir() or (Path(path).suffix == ".py" and Path(path).is_file())
