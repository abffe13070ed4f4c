import errno
import gzip
import stat
import tarfile
import tempfile
import zipfile

import fsspec
import numpy as np
import pytest
from etils.epath import backend
from fsspec.implementations.dirfs import DirFileSystem

from energy_models.data import limits, open_images, read_image
from energy_models.errors import InputError


@pytest.mark.parametrize("name", ["data.zip", "data.tar.gz"])
def test_nothing_is_written_under_a_members_name(tmp_path, monkeypatch, pack, png, name):
    scratch = tmp_path / "deep" / "scratch"
    scratch.mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(scratch)
    archive = pack({"../up.png": png(1), f"{tmp_path}/absolute.png": png(2)}, name)
    assert len(list(open_images(archive).splits["train"])) == 2
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [archive]


def test_links_in_archives_are_ignored(tmp_path, pack, png):
    (tmp_path / "outside.png").write_bytes(png(9))
    with tarfile.open(pack({"a.png": png(1)}, "data.tar"), "a") as archive:
        for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE):
            link = tarfile.TarInfo(f"link{kind.decode()}.png")
            link.type, link.linkname = kind, str(tmp_path / "outside.png")
            archive.addfile(link)
    with zipfile.ZipFile(pack({"a.png": png(1)}, "data.zip"), "a") as archive:
        link = zipfile.ZipInfo("link.png")
        link.external_attr = (stat.S_IFLNK | 0o777) << 16
        archive.writestr(link, str(tmp_path / "outside.png"))
    assert [len(open_images(tmp_path / name).splits["train"]) for name in ("data.tar", "data.zip")] == [1, 1]


def test_zip_names_from_macos_and_powershell(pack, png):
    archive = pack({"cafXX\\a.png": png(0), "tea\\b.png": png(1)}, "data.zip")
    archive.write_bytes(archive.read_bytes().replace(b"XX", "é".encode()))
    assert open_images(archive).classes == ("café", "tea")


@pytest.mark.parametrize("kept_bytes", [1024, 1100, 1540])
def test_a_tar_that_is_cut_short_is_never_read_in_part(pack, png, kept_bytes):
    archive = pack({"a.png": png(0), "b.png": png(1)}, "data.tar")
    archive.write_bytes(archive.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=r"data\.tar"):
        open_images(archive)


@pytest.mark.parametrize("name", ["bomb.zip", "bomb.tar.gz"])
def test_bombs_are_refused(pack, monkeypatch, name):
    monkeypatch.setattr(limits, "EXPANSION_CHECKED_FROM", limits.MIB)
    with pytest.raises(InputError, match=r"bomb.*over 200 times"):
        open_images(pack({"zeros": bytes(8 * limits.MIB)}, name))


def test_an_oversized_member_is_refused_from_its_header(tmp_path):
    member = tarfile.TarInfo("huge.png")
    member.size = 4 * limits.GIB
    (tmp_path / "data.tgz").write_bytes(gzip.compress(member.tobuf()))
    with pytest.raises(InputError, match=r"huge\.png.*512 MiB"):
        open_images(tmp_path / "data.tgz")


def test_a_full_temporary_disk_is_explained(pack, png, monkeypatch):
    class FullDisk(tempfile.SpooledTemporaryFile):
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", FullDisk)
    with pytest.raises(InputError, match=r"No space left.*TMPDIR"):
        open_images(pack({"a.png": png(0)}, "data.tar.gz"))


def test_sources_on_an_object_store(tmp_path, pack, png, monkeypatch):
    class Store(DirFileSystem):
        def _join(self, path):
            return super()._join(path.removeprefix("gs://bucket/"))

    store = Store(str(tmp_path), fsspec.filesystem("file"))
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: store)
    monkeypatch.setattr("etils.epath.gpath._is_tf_installed", lambda: False)
    files = {"x/a.png": png(10), "y/b.png": png(20), "y/.DS_Store": b""}
    for name in ("data", "data.tar.gz"):
        local, remote = open_images(pack(files, name)), open_images(f"gs://bucket/{name}")
        assert remote.summary() == local.summary()
        np.testing.assert_array_equal(remote.splits["train"][1]["image"], local.splits["train"][1]["image"])
    assert read_image("gs://bucket/data/x/a.png").shape == (6, 6, 1)
