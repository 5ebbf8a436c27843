"""The custom architecture through which `mlflow.transformers.load_model` gets the usual objects.

By itself, MLflow would put an adapter on the hub's configuration and tokenizer, and so lose the
labels and special tokens of training. It also has no pipeline for an encoder-decoder model.
trackstop copies this file into such models, so it imports nothing of trackstop's.
"""

import importlib
import json
from pathlib import Path
from typing import Any


class StoredModel:
    """What ``AutoModel`` needs of a model's class. It has no instances."""

    @classmethod
    def register_for_auto_class(cls, auto_class: object) -> None:
        """There is nothing to register."""

    @classmethod
    def from_pretrained(cls, path: str, **options: Any) -> Any:
        """The model whose folder `path` lies in. MLflow has made its code importable."""
        folder = Path(path).parent
        manifest = json.loads((folder / "data" / "manifest.json").read_text(encoding="utf-8"))
        pretrained = importlib.import_module(manifest["transformers"]["loader"])
        pretrained.register_pipeline()
        given = {name: options[name] for name in ("dtype", "device_map") if options.get(name)}
        return pretrained.load_model(folder, **given)
