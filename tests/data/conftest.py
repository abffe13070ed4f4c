import io
import tarfile
import zipfile

import pytest
from PIL import Image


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
