"""Comparing what `preprocess` makes of the example with what validation gave the model.

The example need not come from the validation set, so a difference alone proves nothing. Only those
count that another sample of the same data cannot explain.
"""

import torch
from torch import nn

from trackstop.errors import TrackstopError
from trackstop.packaging.call import Call
from trackstop.packaging.comparison import run_model
from trackstop.packaging.runner import seed_for
from trackstop.packaging.served_call import only_loss_is_gone

_MOST_ROWS = 8  # Of the example. Each is compared with all rows of the witness.
_FEWEST_VALUES = 5
_SPANS_OUTSIDE = 3


def require_like_validation(example: Call, validated: Call) -> None:
    """Raise if the example's floats were clearly prepared otherwise than those of validation."""
    for name, tensor in example.tensors.items():
        seen = validated.tensors.get(name)
        if seen is None or seen.ndim != tensor.ndim or not all(map(_has_rows, (tensor, seen))):
            continue
        rows, seen = (each.detach().cpu().float() for each in (tensor[:_MOST_ROWS], seen))
        if difference := _difference(rows.nan_to_num(0, 0, 0), seen.nan_to_num(0, 0, 0)):
            raise TrackstopError(
                f"The example does not reach the model as validation's data did: {name!r} "
                f"{difference}. Give real rows as the example, and a preprocess that repeats "
                "every step of validation, such as scaling and the order of columns."
            )


def require_same_arguments(model: nn.Module, example: Call, validated: Call) -> None:
    """Raise if validation passed an argument that the example lacks, and the outputs need it."""
    lacking = [name for name in validated.arguments() if name not in example.arguments()]
    seed = seed_for(validated.tensors)
    outputs = run_model(model, validated, seed) if lacking else {}
    for name in lacking:
        without = run_model(model, validated.with_argument((name,), None), seed)
        if isinstance(outputs, str) or isinstance(without, str):
            continue
        if not only_loss_is_gone(outputs, without):
            raise TrackstopError(
                f"Validation passed {name!r} to the model, whose outputs depend on it, but "
                "preprocess does not return it. Return it too, in a tuple or dict of arguments."
            )


def _has_rows(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided
    return is_dense and tensor.is_floating_point() and tensor.ndim > 1 and tensor.numel() > 0


def _difference(rows: torch.Tensor, seen: torch.Tensor) -> str | None:
    if rows.shape[1:] == seen.shape[1:]:
        if any(_is_among(row, seen) for row in rows):
            return None
        if rows.ndim == 2 and _are_reordered(rows, seen):
            return "has the values of a validation row in another order"
        if _are_rescaled(rows, seen):
            return "has validation's first rows on another scale"
    low, high = seen.min().item(), seen.max().item()
    margin = _SPANS_OUTSIDE * (high - low)
    is_outside = ((rows < low - margin) | (rows > high + margin)).flatten(1).any(1)
    if margin and len(seen.unique()) > 4 * _FEWEST_VALUES and is_outside.all():
        return (
            f"has values from {rows.min():.3g} to {rows.max():.3g}, where validation had "
            f"{low:.3g} to {high:.3g}"
        )
    return None


def _is_among(row: torch.Tensor, rows: torch.Tensor) -> bool:
    """Up to the rounding of half precision."""
    return bool(torch.isclose(row, rows, rtol=1e-2, atol=1e-3).flatten(1).all(1).any())


def _are_reordered(rows: torch.Tensor, seen: torch.Tensor) -> bool:
    """Whole numbers do not count: two rows of counts or of one-hot columns may well be so."""
    ordered = seen.sort(1).values
    for row in rows:
        is_telling = len(row[row != row.round()].unique()) >= 2
        is_found = torch.isclose(row.sort().values, ordered, rtol=1e-6, atol=1e-7).all(1).any()
        if not (is_telling and is_found):
            return False
    return True


def _are_rescaled(rows: torch.Tensor, seen: torch.Tensor) -> bool:
    """Whether each column or channel is a linear function of validation's, row by row."""
    count = min(len(rows), len(seen))
    ours, theirs = (each[:count].transpose(0, 1).flatten(1).double() for each in (rows, seen))
    steps = theirs.sort(1).values.diff(dim=1)
    is_varied = (steps > 0).sum(1) >= _FEWEST_VALUES - 1
    # A column that only counts up, such as a time, is a linear function of any stretch of itself.
    is_telling = is_varied & (theirs.diff(dim=1) < 0).any(1)
    ours, theirs = ours[is_telling], theirs[is_telling]
    correlation = torch.cosine_similarity(ours - ours.mean(1, True), theirs - theirs.mean(1, True))
    return bool(is_telling.any() and (correlation > 1 - 1e-6).all())
