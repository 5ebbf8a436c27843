"""Turning the best weights into a verified model that loads without the training source."""

from trackstop.pytorch.packaging.packager import Package, Packager

__all__ = ["Package", "Packager"]
