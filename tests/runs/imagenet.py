"""A stand-in for ImageNet as TFDS prepares it: JPEG files in ArrayRecord shards, and a test split without labels."""

import io
import json

import numpy as np
from PIL import Image


def prepare(root, *, shards, splits, side=16, classes=4):
    """Write ROOT/imagenet2012/5.1.0. Only "train" has several shards. An image's level tells its split."""
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordWriter
    from tensorflow_datasets.proto import tf_example_pb2

    folder, rng, described = root / "imagenet2012" / "5.1.0", np.random.default_rng(0), []
    folder.mkdir(parents=True)
    for split, count in splits.items():
        level, pictures = {"train": 40, "validation": 120, "test": 200}[split], []
        for _ in range(min(count, 128)):
            coarse = Image.fromarray(rng.integers(level - 30, level + 30, (8, 8, 3), np.uint8))
            coarse.resize((side * 4 // 3, side)).save(content := io.BytesIO(), "JPEG", quality=90)
            pictures.append(content.getvalue())
        parts = np.array_split(np.arange(count), shards if split == "train" else 1)
        for number, indices in enumerate(parts):
            path = folder / f"imagenet2012-{split}.array_record-{number:05}-of-{len(parts):05}"
            writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed,max_parallelism:1")
            for index in indices.tolist():
                example = tf_example_pb2.Example()
                example.features.feature["image"].bytes_list.value.append(pictures[index % len(pictures)])
                example.features.feature["label"].int64_list.value.append(-1 if split == "test" else index % classes)
                writer.write(example.SerializeToString())
            writer.close()
        described.append({"name": split, "shardLengths": [str(len(indices)) for indices in parts]})
    features = {
        "image": tfds.features.Image(encoding_format="jpeg"),
        "label": tfds.features.ClassLabel(num_classes=classes),
    }
    tfds.features.FeaturesDict(features).save_config(folder)
    info = {"name": "imagenet2012", "version": "5.1.0", "fileFormat": "array_record", "splits": described}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder
