"""The steps from a Transformers or PEFT model and its weights to a verified package."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from trackstop.checkpoints import hub
from trackstop.checkpoints.weights import renamed_for
from trackstop.model.shards import runs_on_all_ranks
from trackstop.model.unwrap import plain_key
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.huggingface import fit, pretrained, tasks, verification, writing
from trackstop.packaging.huggingface.weights import Locations, link_base, write_adapter, write_base
from trackstop.packaging.manifest import Form, store_example
from trackstop.packaging.options import Register
from trackstop.packaging.recording import make_witness
from trackstop.packaging.runner import describe_error
from trackstop.packaging.witness import Witness

_STORED_ROWS = 3


def write_and_verify(
    model: nn.Module,
    weights: Mapping[str, Any],
    register: Register,
    folder: Path,
    witness: Witness | None,
    checkpoint: Path | None,
) -> str:
    """Write the package into the empty `folder`, and return what it serves, in words.

    The package shares the file `checkpoint`, which holds `weights`, wherever it can.

    Raises:
        FormatError: The format cannot hold this model, or the package fails verification.
    """
    parts = fit.parts_of(model, register)
    validated = witness.call if witness else None
    if validated:
        fit.require_own_tokens(parts, validated)
    form = fit.input_form(parts, register, validated)
    weights = renamed_for(set(map(plain_key, parts.module.state_dict())), weights)
    with _blaming("saving it failed"):
        writing.write_settings(parts, weights, folder)
        if parts.adapter:
            write_adapter(parts, weights, folder)
    with _blaming("saving and loading its weights failed"):
        manifest, reloaded = _store_base(parts, weights, register, folder, form, checkpoint)
    with _blaming("it fails on raw input"):
        items = verification.raw_items(parts, register, validated)
        if validated and parts.component == "image_processor":
            verification.require_image_size(parts, items[0], validated)
        if witness is None and not runs_on_all_ranks(model):
            witness = make_witness(model, verification.probe_call(parts, items[-1]))
        if witness:
            verification.require_witnessed(reloaded, witness)
        processor = pretrained.load_processor(folder)
        verification.require_same_encoding(parts, processor, items)
        item = verification.quick_item(parts, form, items)
        tasks.Task(manifest, reloaded, processor).answers([item], {"max_new_tokens": 1})
    if register.store_example:
        store_example(_example_request(register, form, items), folder)
    inputs = ", ".join(form.get("columns") or [form["item"]["type"]])
    return f"{parts.cls.__name__}({inputs}) for {parts.task}"


def _store_base(
    parts: fit.Parts,
    weights: Mapping[str, Any],
    register: Register,
    folder: Path,
    form: Form,
    checkpoint: Path | None,
) -> tuple[dict[str, Any], nn.Module]:
    """Refer to a hub revision that has these very weights, or else store them.

    Returns:
        The manifest, and the model as it loads.
    """

    def bases() -> Iterator[hub.Revision | Locations]:
        yield from hub.cached_revisions(parts.module)
        if checkpoint and (linked := link_base(parts, weights, folder, checkpoint)):
            yield linked
        yield write_base(parts, weights, folder)

    for base in bases():
        manifest = writing.write_manifest(parts, weights, register, folder, form=form, base=base)
        try:
            reloaded = pretrained.load_model(folder, local_files_only=True)
        except (OSError, RuntimeError):  # The cache lacks its weights, or they have other sizes.
            if isinstance(base, hub.Revision):
                continue
            raise
        if (key := verification.first_difference(reloaded, weights)) is None:
            return manifest, reloaded
    raise FormatError(f"its {key!r} is not as its class builds and loads it")


def _example_request(register: Register, form: Form, items: list[Any]) -> Any:
    """A few rows of the example or, without one, of validation."""
    from trackstop.packaging.raw import forms  # Only this needs pandas.

    rows = verification.example_rows(register)
    if not rows:
        rows = [dict.fromkeys(form["columns"], x) for x in items] if "columns" in form else items
    return forms.as_request(rows[:_STORED_ROWS])


@contextmanager
def _blaming(clause: str) -> Iterator[None]:
    try:
        yield
    except (FormatError, OSError):
        raise
    except Exception as error:  # Transformers and PEFT have many kinds of error.
        raise FormatError(f"{clause} ({describe_error(error)})") from error
