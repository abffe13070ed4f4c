import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from energy_models.data import open_images
from energy_models.errors import InputError


@pytest.fixture
def copy_to(tiny_tfds_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    return lambda place: shutil.copytree(tiny_tfds_dir / "tiny_images/1.0.0", tmp_path / "tiny_images" / place)


def test_prepared_data(tiny_tfds, tiny_tfds_dir):
    data = open_images(tiny_tfds)
    assert data.summary()["splits"] == {"train": 16, "validation": 4, "test": 8}
    assert (data.kind, data.classes, data.shape) == ("tfds", ("even", "odd"), (8, 8, 3))
    with ThreadPoolExecutor(4) as pool:
        examples = list(pool.map(data.splits["train"].__getitem__, range(16)))
    pairs = sorted((round(example["image"].max() * 255), example["label"]) for example in examples)
    assert pairs == [(level, level % 2) for level in range(16)]
    assert list(data.splits["validation"][0]) == ["image"]
    assert open_images(tiny_tfds_dir / "tiny_images/1.0.0").digest == data.digest
    assert open_images(f"{tiny_tfds}:1.*.*", size=4, channels=1).splits["test"][0]["image"].shape == (4, 4, 1)


@pytest.mark.slow
def test_reading_needs_no_tensorflow_jax_or_network(tiny_tfds):
    program = f"""
import sys
attempts = []
def forbid(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        attempts.append(arguments)
        raise OSError("no network in this test")
sys.addaudithook(forbid)
from energy_models.data import open_images
assert not {{"PIL", "tensorflow_datasets"}} & sys.modules.keys()
open_images({tiny_tfds!r}).splits["train"][0]
assert not attempts and not {{"tensorflow", "jax", "flax"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["mnist", "tiny_images:2.0.0", "tiny_images/other"])
def test_unprepared_data_says_what_to_run(tiny_tfds, name):
    with pytest.raises(InputError, match=f"not prepared.*pip install.*'{name}'.*array_record"):
        open_images(f"tfds:{name}")


def test_tfrecord_says_what_to_run(copy_to):
    info = copy_to("1.0.0") / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    with pytest.raises(InputError, match=r"prepared as tfrecord.*file_format='array_record'"):
        open_images("tfds:tiny_images")


def test_a_lone_configuration_is_found_and_several_are_listed(copy_to):
    copy_to("small/1.0.0")
    assert len(open_images("tfds:tiny_images").splits["train"]) == 16
    copy_to("large/1.0.0")
    with pytest.raises(InputError, match="tfds:tiny_images/large, tfds:tiny_images/small"):
        open_images("tfds:tiny_images")


def test_a_damaged_shard_is_named(copy_to):
    shard = next(copy_to("1.0.0").glob("*-test.array_record*"))
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match=r"1\.0\.0 \(test\)"):
        open_images("tfds:tiny_images")
