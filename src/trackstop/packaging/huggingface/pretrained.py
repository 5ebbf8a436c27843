"""Builds this model's Transformers or PEFT objects from its folder.

trackstop copies this file into such a model, so it imports nothing of trackstop's.
"""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers

TEXT_TO_TEXT = "text2text"
"""The pipeline for encoder-decoder models, for which Transformers 5 has none."""


def read_entry(folder: Path) -> dict[str, Any]:
    """What the manifest says of the model."""
    manifest = json.loads((folder / "data" / "manifest.json").read_text(encoding="utf-8"))
    entry: dict[str, Any] = manifest["transformers"]
    return entry


def load_processor(folder: Path) -> Any:
    """The tokenizer or image processor."""
    entry = read_entry(folder)
    cls = getattr(transformers, entry["processor_class"])
    return cls.from_pretrained(folder / "components" / entry["component"])


def load_model(folder: Path, **options: Any) -> Any:
    """The model in eval mode, with a trainable adapter. `options` go to `from_pretrained`."""
    entry, own = read_entry(folder), folder / "model"
    cls = getattr(transformers, entry["model_class"])
    options = {
        "config": transformers.AutoConfig.from_pretrained(own),
        "dtype": entry["dtype"],
        **options,
    }
    if (own / "generation_config.json").exists():
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(own)
    if entry["adapter"] is None:
        return cls.from_pretrained(own, **options)
    if entry["revision"]:
        base = cls.from_pretrained(entry["name"], revision=entry["revision"], **options)
    else:
        files = {file for file, _ in entry["base_weights"].values()}
        stored = {file: safetensors.torch.load_file(own / file) for file in files}
        weights = {key: stored[file][name] for key, (file, name) in entry["base_weights"].items()}
        base = cls.from_pretrained(None, state_dict=weights, **options)
    import peft

    adapter = str(folder / "peft")
    can_train = not peft.PeftConfig.from_pretrained(adapter).is_prompt_learning
    return peft.PeftModel.from_pretrained(
        base, adapter, entry["adapter"], is_trainable=can_train, torch_device="cpu"
    ).eval()


def register_pipeline() -> None:
    """Make ``transformers.pipeline`` know the task `TEXT_TO_TEXT`."""
    from transformers.pipelines import PIPELINE_REGISTRY

    class TextToTextPipeline(transformers.Pipeline):
        """Takes texts and the options of `generate`, and returns each one's ``generated_text``."""

        def _sanitize_parameters(self, **options: Any) -> tuple[Any, Any, Any]:
            return {}, options, {}

        def preprocess(self, input_: Any, **_: Any) -> Any:
            tokenizer: Any = self.tokenizer
            return tokenizer(
                input_, truncation=True, return_token_type_ids=False, return_tensors="pt"
            )

        def _forward(self, input_tensors: Any, **options: Any) -> Any:
            return self.model.generate(**input_tensors, **options)  # type: ignore[operator]

        def postprocess(self, model_outputs: Any, **_: Any) -> Any:
            tokenizer: Any = self.tokenizer
            return {"generated_text": tokenizer.decode(model_outputs[0], skip_special_tokens=True)}

    if TEXT_TO_TEXT not in PIPELINE_REGISTRY.get_supported_tasks():
        PIPELINE_REGISTRY.register_pipeline(TEXT_TO_TEXT, TextToTextPipeline)
