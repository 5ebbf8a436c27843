"""Register small architectures of other libraries, and compare them with what validation saw.

    python benchmarks/architectures.py [name ...]

Each has random weights and trains for three epochs of two steps, with its best in the middle. Its
package is then run on both validation batches: the witness, and one that has other sizes. timm's
models are left out unless it is installed.
"""

import importlib.util
import sys
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import measure

import torch
import transformers
from torch import nn

import trackstop as ts
from trackstop.packaging import loader

VOCABULARY = 40
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
TEXT = {**SMALL, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
IMAGE = {**SMALL, "image_size": 32, "patch_size": 8}
SEQ2SEQ = {
    **{
        f"{side}_{size}": 2
        for side in ("encoder", "decoder")
        for size in ("layers", "attention_heads")
    },
    "d_model": 16,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
T5 = {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 16,
    "num_layers": 1,
    "num_heads": 2,
}


def tokens(rows, labels):
    length = 4 + 2 * rows
    mask = (torch.arange(length) < torch.linspace(length, 3, rows)[:, None]).long()
    ids = torch.randint(3, VOCABULARY, (rows, length)) * mask
    targets = {"row": torch.randint(2, (rows,)), "token": ids % 2, "text": ids.clone()}
    return (), {"input_ids": ids, "attention_mask": mask, "labels": targets[labels]}


def pixels(rows):
    return (), {"pixel_values": torch.randn(rows, 3, 32, 32), "labels": torch.randint(2, (rows,))}


def noise(*shape):
    return lambda rows: ((torch.randn(rows, *shape),), {})


def padded(rows):
    mask = torch.arange(7) >= torch.linspace(7, 2, rows)[:, None]
    return (torch.randn(rows, 7, 8),), {"src_key_padding_mask": mask}


def two_sequences(rows):
    return (torch.randn(rows, 7, 8), torch.randn(rows, 5, 8)), {}


def from_transformers(name, head, batch, **sizes):
    def build():
        config = getattr(transformers, f"{name}Config")(**sizes)
        return getattr(transformers, f"{name}{head}")(config)

    return name, (build, batch)


def from_timm(name, side=32, **options):
    def build():
        import timm

        return timm.create_model(name, num_classes=3, **options)

    return name, (build, noise(3, side, side))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)


classifier = partial(
    from_transformers, head="ForSequenceClassification", batch=partial(tokens, labels="row")
)
tagger = partial(
    from_transformers, head="ForTokenClassification", batch=partial(tokens, labels="token")
)
causal = partial(from_transformers, head="ForCausalLM", batch=partial(tokens, labels="text"))
seq2seq = partial(causal, head="ForConditionalGeneration")
vision = partial(from_transformers, head="ForImageClassification", batch=pixels)

TRANSFORMERS = dict(
    [
        classifier("Bert", **TEXT),
        classifier("Roberta", **TEXT),
        classifier(
            "DistilBert", vocab_size=VOCABULARY, dim=16, n_layers=1, n_heads=2, hidden_dim=16
        ),
        classifier("Albert", **TEXT, embedding_size=8),
        classifier("DebertaV2", **TEXT, pooler_hidden_size=16),
        classifier("ModernBert", **TEXT, cls_token_id=1, sep_token_id=2),
        tagger("Electra", **TEXT, embedding_size=8),
        tagger("MPNet", **TEXT),
        causal("GPT2", head="LMHeadModel", vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2),
        causal("Llama", **DECODER),
        causal("Qwen2", **DECODER),
        causal("Gemma2", **DECODER),
        causal("Mixtral", **DECODER, num_local_experts=3),
        causal("GPTNeoX", **TEXT),
        causal("OPT", **TEXT, ffn_dim=16, word_embed_proj_dim=16),
        causal("Bloom", vocab_size=VOCABULARY, hidden_size=16, n_layer=1, n_head=2),
        causal("Mamba", vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=1, state_size=4),
        seq2seq("T5", **T5, decoder_start_token_id=0),
        seq2seq("Bart", **SEQ2SEQ),
        vision("ViT", **IMAGE),
        vision("Dinov2", **IMAGE),
        vision("Swin", image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4),
        vision("ResNet", embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1]),
        vision("ConvNext", num_stages=2, hidden_sizes=[8, 8], depths=[1, 1]),
        from_transformers(
            "Wav2Vec2",
            "ForCTC",
            noise(400),
            **TEXT,
            conv_dim=[8, 8],
            conv_stride=[4, 2],
            conv_kernel=[8, 3],
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            mask_time_prob=0,
        ),
    ]
)
TIMM = dict(
    [
        from_timm("test_resnet"),
        from_timm("test_efficientnet"),
        from_timm("test_byobnet"),
        from_timm("test_nfnet"),
        from_timm("test_convnext"),
        from_timm("test_mambaout"),
        from_timm("test_vit", img_size=32),
        from_timm("mixer_s32_224", 64, img_size=64),
        from_timm("levit_128s", 64, img_size=64, depth=(1, 1, 1)),
    ]
)
TORCH = {
    "LSTM": (lambda: nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True), noise(6, 8)),
    "GRU": (lambda: nn.GRU(8, 4), lambda rows: ((torch.randn(6, rows, 8),), {})),
    "RNNCell": (lambda: nn.RNNCell(8, 4), noise(8)),
    "TransformerEncoder": (encoder, padded),
    "Transformer": (lambda: nn.Transformer(8, 2, 1, 1, 8, batch_first=True), two_sequences),
    "MultiheadAttention": (
        lambda: nn.MultiheadAttention(8, 2, batch_first=True),
        lambda rows: ((torch.randn(rows, 5, 8),) * 3, {}),
    ),
    "EmbeddingBag": (
        lambda: nn.EmbeddingBag(VOCABULARY, 4, max_norm=1),
        lambda rows: ((torch.randint(VOCABULARY, (rows, 5)),), {}),
    ),
    "Bilinear": (lambda: nn.Bilinear(8, 8, 2), lambda rows: (tuple(torch.randn(2, rows, 8)), {})),
    "LazyConv3d": (
        lambda: nn.Sequential(nn.LazyConv3d(2, 3), nn.LazyBatchNorm3d()),
        noise(1, 5, 5, 5),
    ),
    "spectral_norm": (lambda: nn.utils.spectral_norm(nn.ConvTranspose1d(2, 2, 3)), noise(2, 9)),
}


def outputs_of(model, batch):
    args, kwargs = batch
    return dict(loader.named(loader.plain(model(*args, **kwargs))))


def train(model, make_batch, folder):
    """Return the result, and the validation batches with their outputs at the best check."""
    batches = [make_batch(4), make_batch(5)]
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    options = {"offline": True, "directory": folder, "progress": False}
    with ts.track(model, optimizer, register="model", **options) as run:
        for score in (2, 1, 3):
            model.train()
            for _ in range(2):
                optimizer.zero_grad()
                next(iter(outputs_of(model, make_batch(4)).values())).square().mean().backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                outputs = [outputs_of(model, batch) for batch in batches]
            if run.check(val_loss=score).is_best:
                seen = outputs
    return run.result, list(zip(batches, seen, strict=True))


def is_right(served, model, batch, seen):
    """Whether the package gives every prediction that was seen. A loss goes with its labels."""
    args, kwargs = batch
    if served.manifest["inputs"][-1]["name"] == "decoder_input_ids":
        shifted = model.prepare_decoder_input_ids_from_labels(kwargs["labels"])
        kwargs = {**kwargs, "decoder_input_ids": shifted}
    positional = iter(args)
    names = [spec["name"] for spec in served.manifest["inputs"]]
    answers = served.run(
        {name: kwargs[name] if name in kwargs else next(positional) for name in names}
    )
    return all(
        name in answers
        and torch.allclose(answers[name], tensor, 1e-3, 1e-4 * tensor.abs().max().item())
        for name, tensor in seen.items()
        if name != "loss"
    )


def judge(build, make_batch, folder):
    torch.manual_seed(0)
    model = build()
    result, validated = train(model, make_batch, folder)
    package = Path(result.checkpoint).parents[1] / "model"
    if not package.exists():
        return "refused", result.note
    served = loader.Model(package / "data")
    try:
        right = all(is_right(served, model, batch, seen) for batch, seen in validated)
    except Exception as error:
        return "wrong", repr(error)[:200]
    return "registered" if right else "wrong", served.manifest["format"]


def main(wanted):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    architectures = TORCH | TRANSFORMERS | (TIMM if importlib.util.find_spec("timm") else {})
    counts = Counter()
    with measure.scratch() as folder:
        for name in wanted or architectures:
            began = time.perf_counter()
            verdict, detail = judge(*architectures[name], folder)
            counts[verdict] += 1
            print(f"{name}: {verdict} ({detail}), {time.perf_counter() - began:.0f} s", flush=True)
    print(", ".join(f"{counts[each]} {each}" for each in ("registered", "refused", "wrong")))


if __name__ == "__main__":
    main(sys.argv[1:])
