import pytest

from trackstop import TrackstopError
from trackstop.reports.replay.from_files import read_files


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        file = tmp_path / "metrics.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_files([file], **options).curves[0].values

    return read


SPELLINGS = {
    "keras": "epoch,loss,val_loss\r\n0,2,1.5\r\n1,1,NA\r\n2,1,0.25\r\n",
    "lightning": "epoch,step,train_loss,val_loss\n0,9,2,\n0,9,,1.5\n1,19,1,\n1,19,,0.25\n",
    "semicolons": "\ufeffEpoch;Val Loss\n1;1,5\n2;0,25\n",
    "title": "Run 3, val_loss\nval_loss\n\nepoch\tlr\tVAL_LOSS\n\t\t\n1\t1\t1.5\n\n2\t1\t2.5e-1\n",
    "quoted commas": 'epoch, val_loss\n1, "1,5"\n2, "0,25"\n',
    "lone column": "val_loss\n1,5\n0,25\n",
    "percent": "epoch;val/loss\n1;150 %\n2;25,0%\n",
    "sorted by value": "epoch,val_loss\n10,0.25\n9,1.5\n",
    "repeated header": "epoch,val_loss\n0,1.5\nepoch,val_loss\n1,0.25\nsaved on Monday\n",
    "two checks an epoch": "epoch,val_loss\n0,1.5\n0,0.25\n",
    "grouped steps": "step;val_loss\n500;1,5\n1.000;0,25\n",
    "new header": "epoch,loss,val_loss\n0,9,1.5\nepoch,val_loss,lr,loss\n1,0.25,9,9\n",
    "new header, no counter": "loss,val_loss\n9,1.5\nval_loss,lr,loss\n0.25,9,9\n",
    "steps within epochs": "epoch,step,val_loss\n0,9,1.5\n1,4,0.25\n",
    "exact name first": "Val_Loss,val_loss\n9,1.5\n9,0.25\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_curve(read, spelling):
    assert read(SPELLINGS[spelling]) == [1.5, 0.25]


def test_non_finite_values_are_checks(read):
    assert str(read("epoch;val_loss\n0;nan\n1;inf\n2;\u22121\n")) == "[nan, inf, -1.0]"


def test_other_values_or_the_user_settle_what_a_separator_means(read):
    assert read("epoch;val_loss\n0;1,234\n1;0,987\n") == [1.234, 0.987]
    assert read("epoch;val_loss\n0;1.234\n1;987,5\n") == [1234, 987.5]
    assert read('epoch,val_loss\n0,"1,234"\n1,987.5\n') == [1234, 987.5]
    assert read("epoch,val_loss\n0,1.234\n1,2\n") == [1.234, 2]
    assert read("epoch;val_loss\n0;1,234\n1;987\n", decimal=".") == [1234, 987]


def test_another_encoding_is_named_not_guessed(read):
    content = "époque,val_loss\n1,0.5\n".encode("utf-16")
    with pytest.raises(TrackstopError, match="--encoding"):
        read(content)
    assert read(content, encoding="utf-16") == [0.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch;val_loss\n0;1,234\n1;987\n", "line 2: '1,234' could be 1234 or 1.234.*--decimal"),
        ("epoch;val_loss\n0;0.5\n1;0.4\n2;0,3\n", "line 4: '0,3' is not a number"),
        ("epoch,val_loss\n0,0.5\n1,tensor(0.4)\n", r"line 3: 'tensor\(0.4\)' is not a number"),
        ("epoch,val_loss\n0,0,5\n", "line 2 has more cells than the header"),
        ("epoch,val_loss\n2,1\n1,2\n2,3\n0,4\n1,5\n0,6\n", "several runs seem to be mixed"),
        ("epoch,val_loss\n0,3\n1,2\nAverage,2.5\n", "line 4 has 'Average' as its epoch"),
        ("val_loss,val_loss\n1,2\n", "2 columns are called 'val_loss'"),
        ("Title\nepoch;acc\n0;0,5\n", r"--monitor to one of \['epoch', 'acc'\]"),
        ("epoch,val_loss\n0,\n", "is empty"),
        ("", "no column is 'val_loss'"),
    ],
)
def test_an_unclear_file_gets_a_message_that_names_the_cause(read, content, message):
    with pytest.raises(TrackstopError, match=f"metrics.csv: .*{message}"):
        read(content)
