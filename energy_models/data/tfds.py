"""Data sets that TensorFlow Datasets has prepared as ArrayRecord, read without TensorFlow.

The folder is found here, not by `tfds.builder`, which may consult Google Cloud for a name it lacks.
"""

import bisect
import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from energy_models.data import digests, limits, splits
from energy_models.data.blobs import is_remote, located
from energy_models.data.options import Options
from energy_models.data.records import EncodedImages, encoded_dataset
from energy_models.data.source import Dataset
from energy_models.errors import InputError

INFO_FILE = "dataset_info.json"
NAME = re.compile(r"(?P<dataset>\w+(?:/\w[\w.-]*)?)(?::(?P<version>\d+\.[\d*]+\.[\d*]+))?")
VERSION = re.compile(r"\d+\.\d+\.\d+")
_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0,footer_prefetch_bytes:64k"


def prepared_folder(source: str) -> epath.Path | None:
    """The folder of `tfds:NAME[/CONFIG][:VERSION]`, by default its newest version. None for other data."""
    if (name := source.removeprefix("tfds:")) == source:
        with limits.reading(source, "path"):
            path = located(source)
            return path if all((path / part).exists() for part in (INFO_FILE, "features.json")) else None
    if not (parts := NAME.fullmatch(name)):
        raise InputError(f"{source}: expected tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:1.0.0.")
    data_dir = epath.Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    with limits.reading(source, "data set"):
        patterns = (f"{config}{parts['version'] or '*'}/{INFO_FILE}" for config in ("", "*/"))
        folders = [info.parent for pattern in patterns for info in (data_dir / parts["dataset"]).glob(pattern)]
    if not (versions := [folder for folder in folders if VERSION.fullmatch(folder.name)]):
        advice = f"Set TFDS_DATA_DIR to where it is, or prepare it: {_how_to_prepare(name)}"
        raise InputError(f"{source}: is not prepared in {data_dir}. {advice}")
    versions = [folder for folder in versions if folder.parent == data_dir / parts["dataset"]] or versions
    if len(configs := sorted({f"tfds:{parts['dataset']}/{folder.parent.name}" for folder in versions})) > 1:
        raise InputError(f"{source}: has several prepared configurations. Choose from {', '.join(configs)}.")
    return max(versions, key=lambda folder: list(map(int, folder.name.split("."))))


def open_tfds(folder: epath.Path, options: Options) -> Dataset:
    def read(own: str, labelled: bool, index: int) -> tuple[str, bytes, int | None]:
        with limits.reading(name := f"{folder} ({own}), example {index}", "record"):
            example = features(own, index)
        return name, bytes(example[image]), int(example[label]) if labelled else None

    with limits.reading(os.fspath(folder), "TFDS data set"):
        (info, features, names), kinds, records = _open(folder), _library().features, {}
        image, label = _feature(info, kinds.Image, "image"), _feature(info, kinds.ClassLabel, "label")
        if image is None:
            raise InputError(f'{folder}: needs a feature "image", or exactly one Image. It has {info.features}.')
        for split, own in names.items():
            labelled = label is not None and read(own, True, 0)[2] != -1  # or the split's labels are withheld
            records[split] = EncodedImages(info.splits[own].num_examples, functools.partial(read, own, labelled))
    digest = digests.Digest()
    digest.add(info.full_name, {split: len(source) for split, source in records.items()})
    unused = [f"{folder}: the split {own} is not used." for own in info.splits if own not in names.values()]
    return encoded_dataset("tfds", records, tuple(info.features[label].names) if label else (), digest, options, unused)


def read_texts(folder: epath.Path, wanted: Sequence[str], limit: int) -> tuple[str, dict[str, list[list[str]]]]:
    """The data set's name, and each split's rows of some text features, if they take at most `limit` bytes."""
    with limits.reading(os.fspath(folder), "TFDS data set"):
        (info, features, names), rows = _open(folder), {}
        if not all(name in info.features for name in wanted):
            raise InputError(f"{folder}: needs the features {' and '.join(wanted)}. It has {info.features}.")
        limits.check_size(os.fspath(folder), int(info.dataset_size), limit)
        for split, own in names.items():
            examples = (features(own, index) for index in range(info.splits[own].num_examples))
            rows[split] = [[bytes(example[name]).decode() for name in wanted] for example in examples]
    return info.config_name or info.name, rows


def _library() -> Any:
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # noqa: SLF001 (TFDS has no public switch)
    return tfds


def _open(folder: epath.Path) -> tuple[Any, Callable[[str, int], Any], dict[str, str]]:
    """The data set's description, a function from a split and an index to the features, and each split's own name."""
    from array_record.python.array_record_module import ArrayRecordReader

    tfds = _library()
    info = tfds.builder_from_directory(folder).info
    if info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        stored_as = info.file_format.value if info.file_format else "tfrecord"
        advice = f"Prepare it again in another folder, and set TFDS_DATA_DIR to that: {_how_to_prepare(info.name)}"
        raise InputError(f"{folder}: is prepared as {stored_as}, which cannot be read by index. {advice}")
    # Parsing without decoding leaves images to our decoder, and other features' decoders unused.
    parse = tfds.core.example_parser.ExampleParserNp(info.features.get_serialized_info()).parse_example
    shards = {split: info.splits[split].file_instructions for split in info.splits if info.splits[split].num_examples}
    starts = {split: [0, *itertools.accumulate(shard.take for shard in own)] for split, own in shards.items()}
    known = {splits.split_named(split) or "": split for split in sorted(shards, reverse=True)}
    if not (known := {name: split for name, split in known.items() if name or len(shards) == 1}):
        raise InputError(f"{folder}: has no train split with examples. Its splits: {list(info.splits)}.")

    # TFDS's own source never closes a shard. A reader on gs:// holds three descriptors, and threads can share one.
    @functools.lru_cache(os.sysconf("SC_OPEN_MAX") // (8 if is_remote(folder) else 3))
    def reader(path: str) -> Any:
        opened = ArrayRecordReader(path, _RANDOM_ACCESS, file_reader_buffer_size=2**15)
        return opened if opened.ok() else opened.close()  # closing raises the cause

    def features(split: str, index: int) -> Any:
        shard = shards[split][number := bisect.bisect(starts[split], index) - 1]
        return parse(reader(shard.filename).read([shard.skip + index - starts[split][number]])[0])

    return info, features, splits.in_order(known, os.fspath(folder))


def _feature(info: Any, kind: type, usual_name: str) -> str | None:
    """The feature of this kind with the usual name, or else the only one of this kind."""
    names = [name for name, feature in info.features.items() if isinstance(feature, kind)]
    return usual_name if usual_name in names else names[0] if len(names) == 1 else None


def _how_to_prepare(name: str) -> str:
    # Not `tfds build`, which needs further packages that TFDS does not declare. ArrayRecord cannot write to gs://.
    archives = "put ILSVRC2012_img_train.tar and ILSVRC2012_img_val.tar in FOLDER/downloads/manual, then "
    return (
        f"with a local FOLDER, {archives * name.startswith('imagenet2012')}"
        'pip install tensorflow importlib_resources && python -c "import tensorflow_datasets as tfds; '
        f"tfds.builder('{name}', data_dir='FOLDER', file_format='array_record').download_and_prepare()\""
    )
