import io
import os
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def png():
    """Encodes a picture of one colour or grey level, by which a test can recognise it."""

    def encode(colour, height=6, width=6):
        buffer = io.BytesIO()
        Image.new("L" if isinstance(colour, int) else "RGB", (width, height), colour).save(buffer, "PNG")
        return buffer.getvalue()

    return encode


@pytest.fixture
def pack(tmp_path):
    """Writes {path: bytes} as a folder, or as the kind of archive that `name` ends in."""

    def write(files, name="data"):
        target = tmp_path / name
        if name.endswith(".zip"):
            with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
                for path, content in files.items():
                    archive.writestr(zipfile.ZipInfo(path), content, zipfile.ZIP_DEFLATED)
        elif ".tar" in name:
            with tarfile.open(target, "w:" + name.partition(".tar")[2].lstrip(".")) as archive:
                for path, content in files.items():
                    member = tarfile.TarInfo(path)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        else:
            target.mkdir()
            for path, content in files.items():
                (target / path).parent.mkdir(parents=True, exist_ok=True)
                (target / path).write_bytes(content)
        return target

    return write


@pytest.fixture(scope="session")
def tiny_tfds_dir(tmp_path_factory):
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])

    class TinyImages(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(8, 8, 3)),
                "label": tfds.features.ClassLabel(names=["even", "odd"]),
                "note": tfds.features.Text(),
            }
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, dl_manager):
            return {
                "train": self._generate_examples(range(16), labelled=True),
                "val": self._generate_examples(range(16, 20), labelled=False),
                "test": self._generate_examples(range(20, 28), labelled=True),
            }

        def _generate_examples(self, levels, labelled):
            for level in levels:
                image = Image.fromarray(np.full((8, 8, 3), level, np.uint8))
                yield level, {"image": image, "label": level % 2 if labelled else -1, "note": "unused"}

    root = tmp_path_factory.mktemp("tfds")
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    TinyImages(data_dir=root, file_format="array_record").download_and_prepare(download_config=offline)
    return root


@pytest.fixture
def tiny_tfds(tiny_tfds_dir, monkeypatch):
    """The name of a prepared data set of 8 × 8 pictures, each of one level, labelled with its parity."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tiny_tfds_dir))
    return "tfds:tiny_images"
