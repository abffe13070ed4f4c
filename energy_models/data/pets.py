"""The Oxford-IIIT Pet layout: `images/BREED_N.jpg` beside `annotations/`, whose trimaps are not photos."""

import re
from collections import defaultdict

from energy_models.data.decoding import has_image_suffix
from energy_models.data.files import Files, normalised
from energy_models.data.folders import Listing, listed_dataset
from energy_models.data.pixels import Size
from energy_models.data.source import Dataset
from energy_models.data.text import readable
from energy_models.errors import InputError

MARKER = re.compile(r"(.*/|)annotations/(?:trimaps/[^/]+|trainval\.txt)")


def open_pets(files: Files, size: Size | None, channels: int | None) -> Dataset | None:
    """None if the files have another layout. Photos that no list names, as in the original, join "train"."""
    marker = next(filter(None, map(MARKER.fullmatch, files.paths)), None)
    if marker is None:
        return None
    root = marker[1]
    photo = re.compile(re.escape(root) + r"images/([^/]+_\d+)\.\w+")
    photos = {}
    lists = {}
    for index, path in enumerate(files.paths):
        if path.startswith(f"{root}annotations/"):
            lists[path.removeprefix(f"{root}annotations/")] = index
        elif has_image_suffix(path):  # the original also has a few .mat files among the photos
            match = photo.fullmatch(path)
            if match is None:
                raise InputError(
                    f"{files.describe(index)}: beside annotations/ of the Oxford pets layout, "
                    "every photo must be images/BREED_NUMBER.jpg."
                )
            photos[normalised(match[1])] = index
    if not photos:
        raise InputError(f"{files.name}: has the Oxford pets' annotations/, but no images/ beside it.")

    _listed(files, lists.get("trainval.txt"), photos)
    test = _listed(files, lists.get("test.txt"), photos)
    stems = defaultdict(list)
    for stem in sorted(photos):
        stems["test" if stem in test else "train"].append(stem)
    listings = {
        split: Listing([photos[stem] for stem in names], [readable(stem.rpartition("_")[0]) for stem in names])
        for split, names in stems.items()
    }
    return listed_dataset("oxford-pets", files, listings, size, channels)


def _listed(files: Files, index: int | None, photos: dict[str, int]) -> set[str]:
    """The photos that a list names, all of which must be there."""
    if index is None:
        return set()
    stems = {re.split(r"[\s,;]", line)[0].strip('"') for line in files.lines(index) if not line.startswith("#")} - {""}
    if not stems:  # an emptied test list would move the test photos into training unnoticed
        raise InputError(f"{files.describe(index)}: lists no photos.")
    if missing := stems - photos.keys():
        raise InputError(f"{files.describe(index)}: lists {min(missing)!r}, which is not in images/.")
    return stems
