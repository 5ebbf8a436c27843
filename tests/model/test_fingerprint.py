"""The fingerprint tells validation sets apart, however they are batched."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trackstop.model.fingerprint import Fingerprint

ROWS = torch.randn(12, 3, 5, generator=torch.Generator().manual_seed(0))


def taken(*passes, model=None):
    fingerprint = Fingerprint(model or nn.Identity())
    for batches in passes:
        for batch in batches:
            fingerprint.add(*((), batch) if isinstance(batch, dict) else ((batch,), {}))
        fingerprint.end_pass()
    return fingerprint


def digest(*passes, **options):
    fingerprint = taken(*passes, **options)
    return fingerprint.digest([fingerprint.share])


@pytest.mark.parametrize("rows", [ROWS, ROWS > 0, (ROWS * 9).long(), ROWS[:, 0, 0], ROWS.half()])
def test_batch_size_and_order_do_not_count_and_one_value_does(rows):
    assert digest([rows]) == digest(rows.flip(0).split(5)) == digest(rows.split(1), [rows])
    other = rows.clone()
    other.view(-1)[-1] = not other.view(-1)[-1]
    digests = {digest([each]) for each in (rows, other, rows[:-1], torch.cat([rows, rows]))}
    assert len(digests - {None}) == 4


def test_the_places_of_values_within_a_row_count():
    assert digest([torch.eye(4)[:2]]) != digest([torch.eye(4)[2:]])


def test_padding_does_not_count_on_either_side():
    def batch(ids):
        return {"input_ids": (ids := torch.tensor(ids)), "attention_mask": (ids != 1).long()}

    alone = digest([batch([[5, 6]]), batch([[7, 8, 9]])])
    assert alone == digest([batch([[5, 6, 1], [7, 8, 9]])])
    assert alone == digest([batch([[1, 1, 5, 6], [1, 7, 8, 9]])])


def test_batches_along_the_second_axis_and_lists_of_images():
    recurrent = nn.GRU(5, 2)
    assert digest([ROWS], model=recurrent) == digest(ROWS.split(2, dim=1), model=recurrent)
    assert digest([[ROWS, ROWS[:2]]]) == digest([[ROWS[:2]], [ROWS]]) != digest([[ROWS]])


def test_it_is_unknown_without_calls_or_if_passes_differ_also_across_a_resume():
    assert digest([]) is None and digest([ROWS], [ROWS + 1], [ROWS]) is None
    for later, expected in [([], digest([ROWS])), ([ROWS], digest([ROWS])), ([-ROWS], None)]:
        fingerprint = taken(later)
        fingerprint.resume(digest([ROWS]))
        assert fingerprint.digest([fingerprint.share]) == expected


def test_ranks_may_divide_the_rows_anew_or_each_take_them_all():
    divided = [taken([ROWS[:4]], [ROWS[9:]]), taken([ROWS[4:]], [ROWS[:9]])]
    for ranks in (divided, [taken([ROWS])] * 2, [taken([ROWS]), taken([])]):
        assert ranks[0].digest([each.share for each in ranks]) == digest([ROWS])


def test_no_value_is_read_before_the_check():
    class NoReading(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert "scalar_dense" not in str(func) and "nonzero" not in str(func)
            return func(*args, **(kwargs or {}))

    ids = torch.ones(2, 3, dtype=torch.long, device="meta")  # It has no values to wait for.
    with NoReading():
        Fingerprint(nn.Identity()).add((), {"input_ids": ids, "attention_mask": ids})
