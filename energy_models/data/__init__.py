"""Readers: files in, NumPy out. docs/data.md lists the formats, rules and limits."""

from energy_models.data.bags import open_bags
from energy_models.data.decoding import read_image
from energy_models.data.opening import fashion_mnist, open_images
from energy_models.data.source import Dataset, Source, Subset, take

__all__ = ["Dataset", "Source", "Subset", "fashion_mnist", "open_bags", "open_images", "read_image", "take"]
