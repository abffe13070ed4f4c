"""Whatever happens to a file, reading it gives sound examples or an InputError that names it."""

import gzip
import io
import struct

import numpy as np
import pytest
from PIL import Image

from energy_models.data import open_images
from energy_models.errors import InputError

TRIALS = 120
IMAGES = ["a.png", "a.jpg", "a.gif", "a.tif", "a.webp", "a.bmp"]
ARCHIVES = ["a.zip", "a.tar", "a.tar.gz", "a.tar.xz"]
ARRAYS = ["a.npy", "a.npz", "a.idx", "a.idx.gz", "data_batch_1.bin"]


def sound_file(name, pack, png, rng):
    values, buffer = rng.integers(0, 256, (3, 8, 8), np.uint8), io.BytesIO()
    if name in ARCHIVES:
        return pack({"x/a.png": png(0), "y/b.png": png(1)}, name).read_bytes()[:3072]
    if name in IMAGES:
        Image.fromarray(values.T).save(buffer, Image.registered_extensions()[name[1:]])
    elif name == "a.npy":
        np.save(buffer, values / np.float32(255))
    elif name == "a.npz":
        np.savez(buffer, images=values, labels=[0, 1, 0])
    elif name.endswith(".bin"):
        buffer.write(b"\7" + rng.bytes(3072))
    else:
        buffer.write(struct.pack(">4I", 0x803, *values.shape) + values.tobytes())
    return gzip.compress(buffer.getvalue(), mtime=0) if name.endswith(".gz") else buffer.getvalue()


def damaged(content, rng):
    if rng.random() < 0.3:
        return content[: rng.integers(len(content))]
    altered = bytearray(content)
    reach = min(len(content), rng.choice([24, 128, 1 << 20]))  # headers are where parsers fail
    for position in rng.integers(reach, size=rng.integers(1, 4)):
        altered[position] = rng.integers(256)
    return bytes(altered)


@pytest.mark.filterwarnings("ignore")  # Pillow and NumPy remark on odd headers
@pytest.mark.parametrize("name", IMAGES + ARCHIVES + ARRAYS)
def test_damaged_files(pack, png, rng, name):
    content = sound_file(name, pack, png, rng)
    path = pack({name: content}, "folder") / name
    source = path.parent if name in IMAGES else path
    open_images(source)
    messages = []
    for _ in range(TRIALS):
        path.write_bytes(damaged(content, rng))
        try:
            data = open_images(source, size=4)
            examples = list(data.splits["train"])
        except InputError as error:
            messages.append(str(error))
            continue
        for example in examples:
            assert example["image"].shape == data.shape
            assert 0 <= example["image"].min() <= example["image"].max() <= 1
    assert messages
    assert [message for message in messages if name not in message] == []


def test_sources_that_are_no_data_set(tmp_path, pack, png):
    folder = pack({"one.png": png(0), "empty": b"", "notes.txt": b"some words"})
    causes = {
        "one.png": "one picture",
        "empty": "empty",
        "notes.txt": "is not a folder",
        "gone": "no such file",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            open_images(folder / name)
