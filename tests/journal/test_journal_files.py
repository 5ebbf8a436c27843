"""The journal can be cut anywhere, and its receipt never vouches for other bytes."""

import json

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trackstop as ts
from trackstop.journal import records
from trackstop.journal.file import JournalWriter, read_records
from trackstop.journal.folder import RunFolder, folders_with_journals
from trackstop.journal.history import History
from trackstop.journal.receipt import Receipt


def read(path, offset=0):
    return [record for record, _ in read_records(path, offset)]


def append(path, record):
    writer = JournalWriter(path)
    writer.append(record)
    writer.close()
    return record


def whole_lines(data):
    return [msgspec.convert(json.loads(line), records.Record) for line in data.split(b"\n")[:-1]]


def start(**fields):
    return records.Start(monitor="val_loss", mode="min", **fields)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The journal of a real run."""
    directory = tmp_path_factory.mktemp("journal")
    options = {"offline": True, "directory": directory, "progress": False}
    with ts.track(torch.nn.Linear(2, 1), params={"é\n": "\u2028"}, **options) as run:
        for epoch in run.epochs(2):
            run.log(loss=0.5)
            run.check(val_loss=1 / (epoch + 1))
        run.summary(score=1)
    return next(folders_with_journals(directory)).journal.read_bytes()


def test_a_real_journal_cut_at_every_byte_keeps_its_whole_records(real, tmp_path):
    folder = RunFolder(tmp_path)
    for size in range(len(real) + 1):
        folder.journal.write_bytes(real[:size])
        kept = whole_lines(real[:size])
        assert read(folder.journal) == kept
        assert folder.is_pending() == bool(kept)
        assert (History.of(folder.journal).end is not None) == (size == len(real))
        # The next writer closes the torn line, which counts if only its newline was missing.
        added = append(folder.journal, records.Summary({}))
        assert read(folder.journal) == [*whole_lines(real[: size + 1]), added]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.text(max_size=8), st.floats(allow_nan=False)), min_size=1, max_size=3))
def test_a_reader_that_follows_byte_by_byte_sees_each_record_once(tmp_path_factory, values):
    source, growing = (tmp_path_factory.mktemp("cut") / "journal.jsonl" for _ in range(2))
    written = [append(source, records.Summary({key: value})) for key, value in values]
    seen, offset = [], 0
    with growing.open("wb", buffering=0) as file:
        for byte in source.read_bytes():
            file.write(bytes([byte]))
            for record, after in read_records(growing, offset):
                seen.append(record)
                offset = after
    assert seen == written


def test_what_a_power_cut_leaves_in_the_middle_is_passed_over(real, tmp_path):
    first, rest = real.split(b"\n", 1)
    (tmp_path / "j").write_bytes(first + b"\n" + bytes(4096) + b"\n\xff\xfe\n17\n{}\n" + rest)
    assert read(tmp_path / "j") == whole_lines(real)


def test_a_receipt_does_not_vouch_for_a_journal_that_was_cut_and_grew_again(real, tmp_path):
    journal = tmp_path / "j"
    journal.write_bytes(real)
    receipt = Receipt()
    receipt.advance_to(journal, len(real))
    append(journal, records.Summary({}))
    assert receipt.delivered(journal) == len(real)
    journal.write_bytes(real[:-50])
    assert receipt.delivered(journal) == 0
    append(journal, records.Summary({"x" * 100: 1}))
    assert receipt.delivered(journal) == 0


def test_a_torn_tail_does_not_keep_a_delivered_run_pending(tmp_path):
    folder = RunFolder(tmp_path)
    append(folder.journal, start(resume_key="key"))
    append(folder.journal, records.End("killed", "It was killed."))
    receipt = Receipt()
    receipt.advance_to(folder.journal, folder.journal.stat().st_size)
    receipt.history = History.of(folder.journal)
    receipt.save(folder.receipt)
    with folder.journal.open("ab") as file:
        file.write(b'{"kind":"res')
    assert not folder.is_pending()


def test_a_later_format_is_refused_with_the_fix(tmp_path):
    append(tmp_path / "j", start(format=records.FORMAT + 1))
    with pytest.raises(ts.TrackstopError, match="upgrade"):
        read(tmp_path / "j")


@pytest.mark.parametrize("line", [b'{"kind":"new"}', b'{"kind":"file","role":"new"}'])
def test_a_record_that_is_not_understood_is_not_passed_over(real, tmp_path, line):
    (tmp_path / "j").write_bytes(real + line + b"\n")
    with pytest.raises(ts.TrackstopError, match="upgrade"):
        read(tmp_path / "j")


def test_a_stop_whose_message_is_no_text_can_be_read(tmp_path):
    (tmp_path / "j").write_text('{"kind":"end","time":1,"reason":"mine","message":null}\n')
    assert read(tmp_path / "j")[0].message == "None"


def test_numpys_numbers_and_strings_are_written_as_plain_ones(tmp_path):
    append(tmp_path / "j", records.Points([(np.str_("a"), np.int64(1), 2, np.float32(0.5))]))
    assert read(tmp_path / "j")[0].points == [("a", 1, 2, 0.5)]


def test_a_check_is_in_the_journal_when_it_returns(tmp_path):
    with ts.track(torch.nn.Linear(2, 1), offline=True, directory=tmp_path, progress=False) as run:
        run.log(loss=2.0)
        run.check(val_loss=1.0)
        written = read(next(folders_with_journals(tmp_path)).journal)
        _, logged, checked = (each for each in written if not isinstance(each, records.FileReady))
        assert (logged.points[0][3], checked.value) == (2.0, 1.0)


def test_points_that_are_not_finite_or_have_odd_keys_come_back(tmp_path):
    for point in [("é", 0, 1, 0.1), ("a", 0, 1, float("nan")), ("null\udc80", 0, 1, -float("inf"))]:
        append(tmp_path / "journal", records.Points([point]))
        assert str(read(tmp_path / "journal")[-1].points) == str([point])


def test_a_directory_that_cannot_be_written_is_said_with_the_fix(tmp_path):
    (tmp_path / "file").touch()
    run = ts.track(torch.nn.Linear(2, 1), offline=True, directory=tmp_path / "file" / "runs")
    with pytest.raises(ts.TrackstopError, match="directory="), run:
        pass
