"""Writing figures, images, text and mappings as the files that MLflow's UI shows."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trackstop.errors import require

if TYPE_CHECKING:
    from PIL.Image import Image

_CHANNELS = (1, 3, 4)


def write_text(text: str, file: Path) -> None:
    """As UTF-8, with its line ends as they are."""
    require(isinstance(text, str), "text", type(text), "a string")
    file.write_bytes(text.encode(errors="backslashreplace"))


def write_mapping(data: object, file: Path) -> None:
    """As YAML if the file's name says so, else as JSON."""
    plain = _plain(data)
    require(isinstance(plain, dict | list), "data", type(data), "a mapping or a list")
    if file.suffix.lower() in (".yaml", ".yml"):
        import yaml

        write_text(yaml.safe_dump(plain, allow_unicode=True, sort_keys=False), file)
    else:
        write_text(json.dumps(plain, indent=2), file)


def write_figure(figure: Any, options: Mapping[str, Any], file: Path) -> None:
    """A Matplotlib or Plotly figure, in the format that the file's name ends with."""
    require(bool(file.suffix), "file", file.name, "a name that ends with a format, such as .png")
    if hasattr(figure, "savefig"):
        figure.savefig(file, **options)
    elif not hasattr(figure, "write_html"):
        raise TypeError(
            f"log_figure got a {type(figure).__name__}: pass a Matplotlib or Plotly figure. "
            "That of Matplotlib axes is ax.figure."
        )
    elif file.suffix.lower() == ".html":
        figure.write_html(file, **{"include_plotlyjs": "cdn", **options})
    else:
        figure.write_image(file, **options)


def write_image(image: object, file: Path) -> None:
    """In the format that the file's name ends with."""
    require(bool(file.suffix), "file", file.name, "a name that ends with a format, such as .png")
    picture = as_picture(image)
    if file.suffix.lower() in (".jpg", ".jpeg") and picture.mode not in ("L", "RGB"):
        picture = picture.convert("RGB")
    picture.save(file)


def is_picture(value: object) -> bool:
    """Whether a value is a PIL image, or MLflow's wrapper of one."""
    return hasattr(value, "to_pil") or (hasattr(value, "getbands") and hasattr(value, "save"))


def as_picture(image: Any) -> "Image":
    """A PIL image of an array with its channels last, or of a tensor with its channels first."""
    from PIL.Image import fromarray

    if is_picture(image):
        picture: Image = image.to_pil() if hasattr(image, "to_pil") else image
        return picture
    if isinstance(image, torch.Tensor):
        tensor = image.detach().cpu()
        if tensor.ndim == 3 and tensor.shape[0] in _CHANNELS:
            tensor = tensor.permute(1, 2, 0)
        image = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    require(isinstance(image, np.ndarray), "image", type(image), "a PIL image, array or tensor")
    is_grid = image.ndim == 2 or (image.ndim == 3 and image.shape[2] in _CHANNELS)
    expected = "an array of (height, width, 1, 3 or 4), a tensor with its channels first, or 2-D"
    require(is_grid and image.size > 0, "the image's shape", image.shape, expected)
    pixels = _as_bytes(image)
    return fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _as_bytes(pixels: "np.ndarray[Any, Any]") -> "np.ndarray[Any, Any]":
    """Whole numbers run to 255, and others to 1. Floats beyond that are stretched to fit."""
    require(pixels.dtype.kind in "biuf", "the image's dtype", pixels.dtype, "real numbers")
    if pixels.dtype.kind in "iu":
        span = int(pixels.min()), int(pixels.max())
        require(span[0] >= 0 and span[1] <= 255, "the image's range", span, "integers of 0 to 255")
        return pixels.astype(np.uint8)
    shares = np.nan_to_num(pixels.astype(np.float64), posinf=1, neginf=0)
    low, high = shares.min(), shares.max()
    if low < 0 or high > 1:
        shares = (shares - low) / ((high - low) or 1)
    return np.asarray(shares * 255, np.uint8)


def _plain(value: object) -> object:
    """Data that JSON and YAML both take. Arrays become lists, and other objects their text."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return float(value) if value.dtype.kind == "f" else value.item()
    if isinstance(value, Mapping):
        return {_plain_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value)


def _plain_key(key: object) -> object:
    plain = _plain(key)
    return str(key) if isinstance(plain, dict | list) else plain
