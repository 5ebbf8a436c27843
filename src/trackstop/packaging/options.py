"""How the best model is packaged, and the name that it is registered under."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args

from trackstop.errors import require, require_choice
from trackstop.store.names import require_model_name

FormatName = Literal["pt2", "code", "transformers"]


TASKS = (
    "text-classification",
    "token-classification",
    "text-generation",
    "text2text-generation",
    "fill-mask",
    "feature-extraction",
    "image-classification",
)
TASK_ALIASES = {
    "sentiment-analysis": "text-classification",
    "ner": "token-classification",
    "summarization": "text2text-generation",
    "translation": "text2text-generation",
}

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
            The columns of a DataFrame are matched by name. With `preprocess` or `processor`, it
            is raw input, such as a list of texts or of images.
        format: ``"pt2"`` exports a graph, which needs none of your code; ``"code"`` bundles the
            code that ``forward`` uses; ``"auto"`` tries them in that order.
            ``"transformers"`` is MLflow's flavor of that name, which a `processor` chooses.
        preprocess: Turns raw input into one batch of the model's inputs. It is packaged with
            what it closes over, such as a scaler, and needs an `example`.
        postprocess: Turns the model's outputs into what ``predict`` returns.
        processor: The tokenizer or image processor of a Transformers or PEFT model.
        task: What that model does, such as ``"feature-extraction"``, where its class does not say.
        methods: Those that ``mlflow.pytorch.load_model`` must keep beside ``forward``.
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
    example: object = field(default=None, repr=False, compare=False)
    format: Literal["auto", FormatName] = "auto"
    _: KW_ONLY
    preprocess: Callable[[Any], object] | None = field(default=None, repr=False)
    postprocess: Callable[[Any], object] | None = field(default=None, repr=False)
    processor: Any = field(default=None, repr=False, compare=False)
    task: str | None = None
    methods: Sequence[str] = ()
    requirements: Sequence[str] = ()
    code_paths: Sequence[str | os.PathLike[str]] = ()
    store_example: bool = False

    def __post_init__(self) -> None:
        require_model_name("name", self.name)
        expected = "a name with no '?', tab or line break, which a model's URI cannot hold"
        require(set(self.name).isdisjoint("?\t\r\n"), "name", self.name, expected)
        require_choice("format", self.format, ("auto", *get_args(FormatName)))
        require_choice("store_example", self.store_example, (True, False))
        self._validate_steps()
        self._validate_processor()
        self._validate_example()
        ok = isinstance(self.requirements, list | tuple) and all(
            isinstance(line, str) and _REQUIREMENT.fullmatch(line) for line in self.requirements
        )
        require(ok, "requirements", self.requirements, "a list such as ['timm==1.0.9']")
        ok = isinstance(self.code_paths, list | tuple) and all(map(_is_code, self.code_paths))
        require(ok, "code_paths", self.code_paths, "a list of existing .py files and folders")
        object.__setattr__(self, "requirements", tuple(self.requirements))
        # Absolute, because the working directory may change before training ends.
        object.__setattr__(self, "code_paths", tuple(map(os.path.abspath, self.code_paths)))

    @property
    def has_steps(self) -> bool:
        """Whether there is a `preprocess` or a `postprocess`."""
        return self.preprocess is not None or self.postprocess is not None

    @property
    def takes_raw_input(self) -> bool:
        """Whether the example is what the served model takes, and not what ``forward`` does."""
        is_table = _has_named_columns(self.example) and not self.wants_transformers
        return self.preprocess is not None or is_table

    @property
    def serves_tensors(self) -> bool:
        """Whether the served model takes and returns what ``forward`` does."""
        return not (self.takes_raw_input or self.has_steps)

    def _validate_steps(self) -> None:
        for name, step in (("preprocess", self.preprocess), ("postprocess", self.postprocess)):
            require(step is None or callable(step), name, step, "a function of one argument")
        ok = isinstance(self.methods, list | tuple) and all(
            isinstance(name, str) and all(map(str.isidentifier, name.split(".")))
            for name in self.methods
        )
        require(ok, "methods", self.methods, "a list of names, such as ['decode']")
        object.__setattr__(self, "methods", tuple(self.methods))
        expected = "'auto' or 'code' with methods=, since a graph holds only forward"
        require(not (self.methods and self.format == "pt2"), "format", self.format, expected)

    def _validate_processor(self) -> None:
        """That one is there where it is needed is checked later: the Trainer may pass its own."""
        if self.task is not None:
            require_choice("task", self.task, (*TASKS, *TASK_ALIASES))
        if self.processor is not None:
            ok = hasattr(self.processor, "save_pretrained")
            expected = "a tokenizer or processor, such as AutoTokenizer.from_pretrained(name)"
            require(ok, "processor", self.processor, expected)
        if self.wants_transformers:
            expected = "'auto' or 'transformers' with processor=, task= or an example of texts"
            require(self.format in ("auto", "transformers"), "format", self.format, expected)
            name = "preprocess" if self.preprocess else "postprocess"
            expected = "either that or processor=; your own functions can close over the tokenizer"
            require(not self.has_steps, name, getattr(self, name), expected)

    @property
    def wants_transformers(self) -> bool:
        """Whether an option asks for that format."""
        is_named = self.task is not None or self.format == "transformers"
        # Only a tokenizer can take a list of texts as it is.
        has_texts = isinstance(self.example, list) and {type(x) for x in self.example} == {str}
        return self.processor is not None or is_named or (has_texts and self.preprocess is None)

    def _validate_example(self) -> None:
        example: Any = self.example
        if _has_named_columns(example):
            names = list(example.columns)
            ok = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
            require(ok, "example.columns", names, "distinct strings as the names of the columns")
            require(len(example) > 0, "len(example)", 0, "a few real rows")
        if self.wants_transformers:
            return
        if self.preprocess is not None:
            expected = "raw input with preprocess=, such as a few rows or a list of texts"
            require(example is not None, "example", example, expected)
        elif _has_named_columns(example):
            others = [name for name, dtype in example.dtypes.items() if dtype.kind not in "biuf"]
            expected = "only columns of numbers, or a preprocess= that turns these into numbers"
            require(not others, "example.columns", others, expected)
        elif example is not None:
            ok = isinstance(example, tuple | Mapping) or hasattr(example, "__array__")
            expected = (
                "a tensor, an array, a tuple of positional inputs or a dict of keyword ones; "
                "raw input needs preprocess= or processor="
            )
            require(ok and _holds_array(example), "example", example, expected)


class RegisterIfPossible(Register):
    """Options whose `processor` a framework has supplied, so that other formats may be tried."""


def with_default_processor(register: str | Register, processor: object) -> Register:
    """`register` with a framework's processor, unless the user has said what to serve."""
    register = Register(register) if isinstance(register, str) else register
    if register.processor is not None or not hasattr(processor, "save_pretrained"):
        return register
    if register.wants_transformers:
        return replace(register, processor=processor)
    if register.format == "auto" and register.example is None and not register.has_steps:
        options = {each.name: getattr(register, each.name) for each in fields(register)}
        return replace(RegisterIfPossible(**options), processor=processor)
    return register


def _has_named_columns(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    is_table = pandas is not None and isinstance(value, pandas.DataFrame)
    return is_table and any(isinstance(name, str) for name in value.columns)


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
