"""Tables, words, images and graphs go in, and answers come out."""

import base64
import io
from dataclasses import dataclass
from functools import partial

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from mlflow.exceptions import MlflowException
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.packing import Watched, as_pyfunc, contents, pack, post, weights_of
from torch import nn

import trackstop as ts
from trackstop.errors import TrackstopError
from trackstop.packaging.formats.code.bundle import attach_steps, write_bundle
from trackstop.packaging.options import Register
from trackstop.packaging.raw import forms, path, reading, serving

CLASSES = np.array(["low", "middle", "high"])
API_TOKEN = "hf_" + "aB3dE6gH9j" * 3 + "kLmN"


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model"


def customers(count=40):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": rng.integers(18, 80, count),
            "income": rng.normal(5e4, 2e4, count),
            "city": rng.choice(["Oslo", "Köln", "Lima"], count),
            "postcode": pd.Categorical(rng.choice(["01234", "98765"], count)),
        }
    )


TABLE = customers()
NUMBERS = TABLE[["age", "income"]].assign(score=np.random.default_rng(1).normal(3, 1, 40))
SCALER = StandardScaler().fit(NUMBERS)


def scaled(table):
    return torch.tensor(SCALER.transform(table), dtype=torch.float32)


@pytest.fixture(scope="module")
def tabular(tmp_path_factory):
    torch.manual_seed(0)
    folder, net = tmp_path_factory.mktemp("tabular") / "model", nn.Linear(7, 3)
    encoder = make_column_transformer(
        (StandardScaler(), ["age", "income"]), (OneHotEncoder(), ["city", "postcode"])
    ).fit(TABLE)
    settings = {"hub_token": API_TOKEN, "offset": 0}
    register = Register(
        "model",
        example=TABLE.head(),
        preprocess=lambda rows: encoder.transform(rows[TABLE.columns]) + settings["offset"],
        postprocess=lambda logits: CLASSES[logits.argmax(1)],
    )
    x = torch.tensor(encoder.transform(TABLE), dtype=torch.float32)
    pack(net, folder, x[20:], register=register)
    return folder, as_pyfunc(folder), CLASSES[net(x).argmax(1)].tolist()


def test_a_table_is_taken_in_any_order_type_and_encoding(tabular):
    _, model, expected = tabular
    assert len(set(expected)) > 1
    other = TABLE[sorted(TABLE, reverse=True)].astype({"age": "float32"}).assign(extra=1)
    assert model.predict(other).tolist() == model.predict(TABLE).tolist() == expected
    assert post(model, other.to_csv(index=False)) == expected
    assert post(model, {"dataframe_split": other.to_dict("split")}) == expected
    assert post(model, {"dataframe_records": other.to_dict("records")[:1]}) == expected[:1]
    assert post(model, {"inputs": other.to_dict("list")}) == expected
    assert post(model, {"instances": other.to_dict("records")}) == expected
    whole = TABLE.assign(income=TABLE.income.round().astype("int64"))
    assert model.predict(whole).tolist() == expected


def test_a_table_that_lacks_a_column_or_a_number_is_refused(tabular):
    _, model, _ = tabular
    with pytest.raises(MlflowException, match=r"missing inputs \['city'\]"):
        model.predict(TABLE.drop(columns="city"))
    with pytest.raises(ValueError, match="'age' must hold numbers"):
        model.predict(TABLE.assign(age="old"))


def test_neither_rows_nor_secrets_are_stored_with_the_steps(tabular):
    folder, model, _ = tabular
    stored = contents(folder)
    assert API_TOKEN.encode() not in stored and model.input_example is None
    for income in TABLE.income:
        assert np.float64(income).tobytes() not in stored and repr(income).encode() not in stored
    assert "scikit-learn==" in (folder / "requirements.txt").read_text()


def test_bound_secrets_and_rows_that_are_only_counted_are_not_stored(tmp_path):
    texts, password = ["confidential", "memo"], "hunter2hunter2"

    def step(x, api_key=API_TOKEN, settings={"password": password}, *, token=API_TOKEN, by=1):  # noqa: B006
        return x * by * len(texts)

    holder = nn.Module()
    register = Register("model", [1], preprocess=partial(step, token=API_TOKEN, by=3))
    attach_steps(holder, register)
    write_bundle(holder, tmp_path / "steps.pth", register, drops_unread=False)
    preprocess, _ = getattr(torch.load(tmp_path / "steps.pth", weights_only=False), serving.STEPS)
    assert preprocess(5) == 30
    assert not any(each.encode() in contents(tmp_path) for each in (API_TOKEN, password, texts[0]))


class Dummies:
    def __init__(self, table):
        self.encoded, self.incomes = pd.get_dummies(table), table.income.to_numpy().copy()

    def __call__(self, rows):
        rows = rows.astype({"income": self.incomes.dtype})
        return pd.get_dummies(rows).reindex(columns=self.encoded.columns, fill_value=0)


def test_a_table_of_which_only_the_columns_are_read_is_not_stored(folder):
    encoded, dummies, net = pd.get_dummies(TABLE), Dummies(TABLE), nn.Linear(7, 2)
    register = Register(
        "model", TABLE.head(), preprocess=lambda rows: dummies(rows).astype(encoded.dtypes)
    )
    x = torch.tensor(encoded.to_numpy("float32"))
    pack(net, folder, x, register=register)
    np.testing.assert_allclose(as_pyfunc(folder).predict(TABLE[7:8]), net(x[7:8]).detach(), 1e-5)
    stored = contents(folder)
    assert not any(np.float64(income).tobytes() in stored for income in TABLE.income)


@pytest.mark.parametrize("missing", [np.nan, None])
def test_a_missing_text_reaches_preprocess_as_in_training(missing):
    table = pd.DataFrame({"city": ["Oslo", missing, "Lima", "Oslo"]}, dtype=object)
    imputer = SimpleImputer(missing_values=missing, strategy="most_frequent")
    encoder = make_pipeline(imputer, OneHotEncoder(handle_unknown="ignore")).fit(table)
    for sent in (None, np.nan):
        rows = reading.read_request([{"city": sent}], forms.describe(table))
        assert encoder.transform(rows).toarray().tolist() == [[0, 1]]


def test_columns_are_matched_by_name_without_any_step(folder):
    net, x = nn.Linear(3, 2), torch.tensor(NUMBERS.to_numpy("float32"))
    register = Register("model", example=NUMBERS.head(), store_example=True)
    assert pack(net, folder, x, register=register).format == "pt2"
    model = as_pyfunc(folder)
    np.testing.assert_allclose(model.predict(NUMBERS.iloc[:, ::-1]), net(x).detach(), rtol=1e-5)
    pd.testing.assert_frame_equal(model.input_example, NUMBERS.head(3))
    with pytest.raises(MlflowException, match="missing inputs"):
        model.predict(NUMBERS.to_numpy())


class Detector(nn.Conv2d):
    def forward(self, images):
        return [{"scores": nn.Conv2d.forward(self, each).mean((1, 2))} for each in images]


def test_any_number_of_encoded_images_of_any_size_is_served(folder):
    def pixels(images):
        return [torch.tensor(np.array(image)).permute(2, 0, 1) / 255 for image in images]

    rng, net = np.random.default_rng(0), Detector(3, 2, 1)
    images = [Image.fromarray(rng.integers(0, 255, (n, 9, 3), "uint8")) for n in range(4, 9)]
    register = Register("model", example=images[:2], preprocess=pixels)
    assert pack(net, folder, pixels(images[1:4]), register=register).remarks() is None
    model, files = as_pyfunc(folder), [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.convert("RGBA").save(file, "PNG")
    texts = [base64.b64encode(file.getvalue()).decode() for file in files]
    expected = [each["scores"].tolist() for each in net(pixels(images))]
    for answers in (
        model.predict([file.getvalue() for file in files]),
        post(model, {"inputs": texts}),
        post(model, {"dataframe_split": {"data": [[text] for text in texts]}}),
    ):
        np.testing.assert_allclose([each["scores"] for each in answers], expected, rtol=1e-5)
    with pytest.raises(ValueError, match="content of an image file"):
        model.predict([b"no picture"])


@pytest.mark.parametrize(("mode", "served"), [("RGB", "RGB"), (None, "L")])
def test_a_grey_example_takes_colour_away_only_if_preprocess_needs_that(mode, served):
    def pixels(images):
        return np.stack([image.convert(mode) for image in images])

    register = Register("model", [Image.new("L", (2, 2), 7)], preprocess=pixels)
    request = forms.as_request([Image.new("RGB", (2, 2), "red")])
    assert reading.read_request(request, path.input_form(register))[0].mode == served


@dataclass
class Graphs:
    x: torch.Tensor
    edges: torch.Tensor
    owner: torch.Tensor

    @property
    def count(self):
        return int(self.owner.max()) + 1


class GraphNet(nn.Linear):
    names = ("no", "yes")

    def forward(self, graphs):
        assert isinstance(graphs, Graphs)
        x = graphs.x.index_add(0, graphs.edges[:, 1], graphs.x[graphs.edges[:, 0]])
        return super().forward(torch.zeros(graphs.count, 2).index_add(0, graphs.owner, x))

    def decode(self, logits):
        return [self.names[index] for index in logits.argmax(1)]

    def describe(self):
        return "unused"


def collate(graphs):
    sizes = torch.tensor([len(graph["x"]) for graph in graphs])
    starts = sizes.cumsum(0) - sizes
    return Graphs(
        torch.cat([torch.tensor(graph["x"]) for graph in graphs]),
        torch.cat([torch.tensor(g["edges"]) + at for g, at in zip(graphs, starts, strict=True)]),
        torch.arange(len(graphs)).repeat_interleave(sizes),
    )


def graphs(count):
    return [
        {"x": torch.randn(n, 2).tolist(), "edges": [[0, n - 1], [1, 0]]}
        for n in range(2, count + 2)
    ]


def test_a_batch_of_graphs_is_built_by_preprocess_and_steps_may_use_the_model(folder):
    net, data = GraphNet(2, 2), graphs(12)
    register = Register(
        "model", example=data[:2], preprocess=collate, postprocess=net.decode, methods=["decode"]
    )
    pack(net, folder, collate(data[4:]), register=register)
    expected = net.decode(net(collate(data)))
    assert post(as_pyfunc(folder), {"inputs": data}) == expected and len(set(expected)) == 2
    native = mlflow.pytorch.load_model(str(folder))
    assert native.decode(torch.eye(2)) == ["no", "yes"] and not hasattr(native, "describe")


def test_a_model_of_graphs_is_held_to_validations_own_batch(folder):
    net, data = GraphNet(2, 2).eval(), graphs(4)
    run = Watched(net, Register("model", example=data[:1], preprocess=collate))
    with torch.no_grad():
        net(collate(data))
        run.close()
        net.weight += 1
    with pytest.raises(TrackstopError, match="does not answer as it did"):
        run.package(weights_of(net), folder)


def test_a_sparse_adjacency_matrix_and_one_item_at_a_time_are_served(folder):
    class Smoother(nn.Linear):
        def forward(self, x, adjacency):
            return torch.sparse.mm(adjacency, super().forward(x)).sum(0, keepdim=True)

    def chain(text):
        x = torch.tensor([[ord(letter) / 100] for letter in text])
        return x, torch.ones(len(text), len(text)).tril().to_sparse()

    net = Smoother(1, 2)
    pack(net, folder, *chain("CCON"), register=Register("model", "CO", preprocess=chain))
    expected = [net(*chain(text))[0].tolist() for text in ("N", "CCC")]
    np.testing.assert_allclose(post(as_pyfunc(folder), {"inputs": ["N", "CCC"]}), expected, 1e-6)


class Words(torch.utils.data.Dataset):
    def __init__(self):
        self.sentences = [["confidential", "memo"], ["memo"], ["a", "memo", "a"]]
        self.numbers = {"a": 1, "memo": 2}

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, index):
        return self.sentences[index]


def test_a_graph_can_have_steps_and_they_store_no_data_set(folder):
    data, net = Words(), nn.Embedding(3, 2)

    def numbered(sentences):
        rows = [torch.tensor([data.numbers.get(word, 0) for word in each]) for each in sentences]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True)

    register = Register("model", data.sentences, "pt2", preprocess=numbered)
    pack(net, folder, numbered(data.sentences), register=register)
    model, request = as_pyfunc(folder), [["memo"], ["a", "new", "a", "memo", "a"]]
    np.testing.assert_allclose(post(model, {"inputs": request}), net(numbered(request)).detach())
    assert b"confidential" not in contents(folder)
    with pytest.raises(ValueError, match=r"input\[0\] must be list"):
        model.predict(["a", "memo"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocess": lambda rows: scaled(rows)[:, :2]}, r"shape \(5, 2\), on which the model"),
        ({"preprocess": lambda rows: rows["height"]}, r"preprocess fails .*KeyError"),
        ({"preprocess": StandardScaler().fit_transform}, "when it comes alone"),
        ({"preprocess": lambda rows: (rows - NUMBERS.mean()) / NUMBERS.std()}, "'mean'"),
        ({"preprocess": scaled, "postprocess": lambda out: out.logits}, "postprocess fails"),
        ({"preprocess": scaled, "postprocess": lambda out: [object()]}, "cannot be sent as JSON"),
        ({"preprocess": scaled, "example": [object()]}, "which a client cannot send"),
        ({"example": NUMBERS[["age"]]}, r"example gives .* \(40, 1\)"),
        ({"methods": ["decode"]}, "no method 'decode'"),
    ],
)
def test_what_does_not_fit_is_told_before_training(options, message, offline):
    register = Register("model", **{"example": NUMBERS.head(), **options})
    with (
        pytest.raises(TrackstopError, match=message),
        ts.track(nn.Linear(3, 2), register=register, **offline),
    ):
        pytest.fail("Training has begun.")


def test_codes_that_depend_on_earlier_rows_are_told_before_training(offline, caplog):
    register = Register(
        "model", ["a", "a", "b"], preprocess=lambda x: pd.factorize(np.array(x))[0][:, None]
    )
    with ts.track(nn.Embedding(2, 2), register=register, strict=False, **offline):
        assert "row 2 of the example another 'input' when it comes alone" in caplog.text


def test_preprocess_is_held_to_what_it_did_at_the_best_check(folder):
    net, scaler = nn.Linear(3, 2).eval(), StandardScaler().fit(NUMBERS * 5)
    run = Watched(net, Register("model", NUMBERS.head(8), preprocess=scaler.transform))
    scaler.fit(NUMBERS)
    with torch.no_grad():
        expected = net(scaled(NUMBERS))
    run.close()
    scaler.partial_fit(NUMBERS + 1)
    with pytest.raises(TrackstopError, match="than it did at the best check"):
        run.package(weights_of(net), folder)
    scaler.fit(NUMBERS)
    run.package(weights_of(net), folder)
    np.testing.assert_allclose(as_pyfunc(folder).predict(NUMBERS), expected, atol=1e-5)


def test_trying_the_example_leaves_training_as_it_was(offline):
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
    register, state = Register("model", NUMBERS.head(), preprocess=scaled), torch.get_rng_state()
    with ts.track(net, register=register, strict=False, **offline):
        assert net.training and net[0].num_batches_tracked == 0
        assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("rows", "preprocess", "message"),
    [
        (NUMBERS[:5], lambda rows: rows.to_numpy(), "where validation had"),
        (NUMBERS[30:], lambda rows: scaled(rows).flip(1), "in another order"),
        (NUMBERS[20:], lambda rows: scaled(rows) / 2, "on another scale"),
    ],
)
def test_a_preprocess_unlike_validations_is_refused(rows, preprocess, message, folder, caplog):
    register = Register("model", example=rows, preprocess=preprocess)
    with pytest.raises(TrackstopError, match=message):
        pack(nn.Linear(3, 2), folder, scaled(NUMBERS[20:]), register=register)
    assert message in caplog.text  # At the first check.


def test_a_preprocess_that_forgets_an_argument_is_refused(folder):
    class Masked(nn.Linear):
        def forward(self, x, mask=1):
            return super().forward(x * mask)

    register = Register("model", example=NUMBERS.head(), preprocess=scaled)
    with pytest.raises(TrackstopError, match="Validation passed 'mask'"):
        pack(Masked(3, 2), folder, scaled(NUMBERS), mask=torch.rand(3), register=register)


def test_a_table_comes_back_from_a_request_as_it_was():
    table = TABLE.head(3).assign(
        flag=[True, False, True],
        seen=pd.to_datetime(["2020-01-01", "2021-02-03", None]).tz_localize("Europe/Oslo"),
        rate=np.array([0.5, np.nan, 1], "float32"),
        words=[["a"], [], ["b", "c"]],
    )
    again = reading.read_request(forms.as_request(table), forms.describe(table))
    pd.testing.assert_frame_equal(again, table)
    new = reading.read_request(table.assign(postcode="5", age=1.5), forms.describe(table))
    assert new.postcode.cat.codes.tolist() == [2] * 3 and new.age.tolist() == [1.5] * 3
