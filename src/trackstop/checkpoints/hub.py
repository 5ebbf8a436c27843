"""The base of a PEFT model on the Hugging Face hub, which need not be stored a second time."""

import sys
from dataclasses import dataclass
from pathlib import Path

from torch import nn


@dataclass(frozen=True)
class Revision:
    """A commit of a hub repository, and its `folder` in this machine's cache."""

    repository: str
    commit: str
    folder: Path


def cached_revisions(module: nn.Module) -> list[Revision]:
    """Those that the base of a PEFT model may be, likeliest first. It makes no request.

    A model remembers only its repository's name, so the caller must compare the weights.
    """
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(module, peft.PeftModel):
        return []
    name = getattr(module.get_base_model(), "name_or_path", None)
    if not name or Path(name).exists():
        return []
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    main = cached / "refs" / "main"
    latest = main.read_text(encoding="utf-8").strip() if main.is_file() else None
    folders = sorted(cached.glob("snapshots/*"), key=lambda each: (each.name != latest, each.name))
    return [Revision(name, folder.name, folder) for folder in folders]
