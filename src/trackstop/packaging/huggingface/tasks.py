"""Serves this Transformers or PEFT model from text or images to answers, for `mlflow.pyfunc`.

trackstop copies this file into such a model, so it imports nothing of trackstop's. The files that
are copied with it are found through the manifest.
"""

import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

_SAMPLING = ("temperature", "top_k", "top_p")


class Task:
    """A model and its processor at their task.

    Args:
        manifest: The package's.
        model: The loaded model, on the device that it is to run on.
        processor: Its tokenizer or image processor.
    """

    def __init__(self, manifest: dict[str, Any], model: Any, processor: Any) -> None:
        self._raw, self._model = manifest["raw"], model
        self._task, self._processor = manifest["transformers"]["task"], processor
        self._positions = getattr(model.config, "max_position_embeddings", None) or 0
        if self._positions > 0 and hasattr(processor, "model_max_length"):
            processor.model_max_length = min(processor.model_max_length, self._positions)
        if not self._task.endswith("generation"):
            component = {manifest["transformers"]["component"]: processor}
            inner = model.get_base_model() if hasattr(model, "get_base_model") else model
            # A pipeline knows only the classes of Transformers, but can run an adapted model.
            self._pipeline: Any = transformers.pipeline(
                self._task, inner, device=model.device, **component
            )
            self._pipeline.model = model

    def answers(self, items: list[Any], params: dict[str, Any] | None = None) -> list[Any]:
        """One for each text, pair of texts or image. None depends on the other items."""
        if self._task.endswith("generation"):
            defaults = {param["name"]: param["default"] for param in self._raw["params"]}
            return [self._generate(item, **defaults | (params or {})) for item in items]
        if self._task == "token-classification":
            return list(map(self._entities, items))
        if self._task == "fill-mask":
            return list(map(self._filling, items))
        if self._task == "feature-extraction":
            return [np.array(self._pipeline(item, truncation=True)[0], "float32") for item in items]
        return list(map(self._label, items))

    def _label(self, item: Any) -> tuple[Any, Any]:
        options = {"truncation": True} if self._task == "text-classification" else {}
        config = self._model.config
        [ranked] = self._pipeline([item], top_k=config.num_labels, **options)
        if config.problem_type == "regression" and config.num_labels > 1:
            scores = {each["label"]: each["score"] for each in ranked}
            labels = [config.id2label[index] for index in range(config.num_labels)]
            return labels, [scores[label] for label in labels]
        if config.problem_type != "multi_label_classification":
            return ranked[0]["label"], ranked[0]["score"]
        likely = [each for each in ranked if each["score"] >= 0.5]
        return [each["label"] for each in likely], [each["score"] for each in likely]

    def _entities(self, text: str) -> list[dict[str, Any]]:
        # Training labels a word's first token, and often no other.
        strategy = "first" if self._processor.is_fast else "simple"
        return [
            {key: found[key] for key in ("word", "start", "end")}
            | {"label": found["entity_group"], "score": float(found["score"])}
            for found in self._pipeline(text, aggregation_strategy=strategy)
        ]

    def _filling(self, text: str) -> str:
        """The likeliest token for each mask, with spaces between them."""
        masks = self._pipeline(text, top_k=1)
        best = [each[0] if isinstance(each, list) else each for each in masks]
        return " ".join(each["token_str"].strip() for each in best)

    def _generate(self, prompt: str, return_full_text: bool = False, **options: Any) -> str:
        tokenizer, is_causal = self._processor, self._task == "text-generation"
        inputs = tokenizer(
            prompt, truncation=not is_causal, return_token_type_ids=False, return_tensors="pt"
        ).to(self._model.device)
        prompt_ids = inputs["input_ids"][0] if is_causal else []
        if not options["do_sample"]:
            options = {name: value for name, value in options.items() if name not in _SAMPLING}
        if self._positions > 0 and options["max_new_tokens"]:
            room = self._positions - max(1, len(prompt_ids))
            if room < 1:
                raise ValueError(f"The prompt must be shorter than {self._positions} tokens.")
            options["max_new_tokens"] = min(options["max_new_tokens"], room)
        if not options["max_new_tokens"]:  # The model's own `max_length` holds.
            del options["max_new_tokens"]
        if self._model.generation_config.pad_token_id is None:
            options["pad_token_id"] = tokenizer.pad_token_id or tokenizer.eos_token_id
        with torch.no_grad():
            generated = self._model.generate(**inputs, **options, return_dict_in_generate=False)
        # New tokens are decoded after the prompt's, since alone they may lose a leading space.
        whole, start = (
            tokenizer.decode(ids, skip_special_tokens=True) for ids in (generated[0], prompt_ids)
        )
        return f"{prompt if return_full_text else ''}{whole[len(start) :]}"


class Model(Task):
    """The task as MLflow calls it."""

    def get_raw_model(self) -> Any:
        """The Transformers or PEFT model."""
        return self._model

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """The answers to a request."""
        import pandas as pd  # Training does without it, and verifies only `answers`.

        data = [data] if isinstance(data, str | bytes) else data
        items = importlib.import_module(self._raw["reader"]).read_request(data, self._raw["input"])
        if isinstance(items, pd.DataFrame):
            rows = items.to_numpy().tolist()
            are_pairs = items.shape[1] == 2
            items = [{"text": r[0], "text_pair": r[1]} if are_pairs else r[0] for r in rows]
        answers, columns = self.answers(items, params), self._raw["output"].get("columns")
        return pd.DataFrame(answers, columns=list(columns)) if columns else answers


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Model:
    """The entry point that MLflow looks for in a loader module."""
    folder = Path(path).parent
    manifest = json.loads(Path(path, "manifest.json").read_text(encoding="utf-8"))
    pretrained = importlib.import_module(manifest["transformers"]["loader"])
    model = pretrained.load_model(folder).to((model_config or {}).get("device", "cpu"))
    return Model(manifest, model, pretrained.load_processor(folder))
