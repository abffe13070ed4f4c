"""Zip and tar archives, read by offset. No member's name is ever used as a path, and links are ignored."""

import array
import contextlib
import stat
import struct
import tarfile
import zipfile
from typing import Any

from energy_models.data import limits
from energy_models.data.blobs import Blob, chunks, spool
from energy_models.data.decoding import has_image_suffix
from energy_models.data.files import Files, Paths, is_clutter
from energy_models.errors import InputError

ZIP_ENCRYPTED = 0x1
ZIP_UTF8_NAMES = 0x800
ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of the name and the extra field


def open_archive(blob: Blob) -> Files | None:
    """The listing of a zip or (decompressed) tar archive, or None for any other file."""
    head = blob.read(0, 512)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return Zip(blob)
    if head[257:262] == b"ustar":
        return Tar(blob)
    return None


class _Archive(Files):
    def __init__(self, archive: Blob) -> None:
        super().__init__(archive.name, Paths())
        self.archive = archive
        self.offsets = array.array("q")
        self.sizes = array.array("q")

    def add(self, member: str, offset: int, size: int) -> bool:
        """Lists a member, unless it is clutter."""
        parts = [part for part in member.split("/") if part not in ("", ".", "..")]
        if not parts or any(map(is_clutter, parts)):
            return False
        self.paths.append("/".join(parts))
        self.offsets.append(offset)
        self.sizes.append(size)
        if has_image_suffix(member):
            limits.check_size(f"{self.name}/{member}", size, limits.MAX_IMAGE_BYTES)
        return True

    def size(self, index: int) -> int:
        return self.sizes[index]


class _CheckedHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end, and would drop the rest in silence."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        start = tar.fileobj.tell()
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            tar.fileobj.seek(start)
            if tar.fileobj.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE):
                raise
            raise tarfile.ReadError(f"it is cut short or damaged at byte {start:,}") from error


class Tar(_Archive):
    def __init__(self, archive: Blob) -> None:
        super().__init__(archive)
        with (
            limits.reading(self.name, "tar archive"),
            tarfile.open(fileobj=archive.stream(), mode="r:", tarinfo=_CheckedHeader, encoding="utf-8") as tar,
        ):
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep an object for each
                if member.issparse():
                    raise InputError(f"{self.name}/{member.name}: is stored sparse. Unpack the archive first.")
                if member.isfile():
                    self.add(member.name, member.offset_data, member.size)

    def head(self, index: int, count: int) -> bytes:
        return self.blob(index).read(0, count)

    def blob(self, index: int) -> Blob:
        return self.archive.part(self.describe(index), self.offsets[index], self.sizes[index])


class Zip(_Archive):
    """Keeps five numbers for each member, where a ZipFile keeps about half a kilobyte."""

    def __init__(self, archive: Blob) -> None:
        super().__init__(archive)
        self.packed_sizes = array.array("q")
        self.checksums = array.array("I")
        self.methods = array.array("H")
        with limits.reading(self.name, "zip archive"), zipfile.ZipFile(archive.stream()) as directory:
            members = directory.infolist()
            limits.check_expansion(self.name, archive.size, sum(member.file_size for member in members))
            for member in members:
                if member.flag_bits & ZIP_ENCRYPTED:
                    raise InputError(f"{self.name}: is protected by a password. Unpack it first.")
                name = _zip_name(member)
                is_file = not name.endswith("/") and not stat.S_ISLNK(member.external_attr >> 16)
                if is_file and self.add(name, member.header_offset, member.file_size):
                    self.packed_sizes.append(member.compress_size)
                    self.checksums.append(member.CRC)
                    self.methods.append(member.compress_type)

    def head(self, index: int, count: int) -> bytes:
        with limits.reading(self.describe(index), "zip member"), self._open(index) as stream:
            return stream.read(count)

    def blob(self, index: int) -> Blob:
        name = self.describe(index)
        with limits.reading(name, "zip member"), self._open(index) as stream:
            if self.methods[index] != zipfile.ZIP_STORED:
                limits.check_size(name, self.sizes[index], limits.MAX_SPOOL_BYTES)
                return spool(name, chunks(stream))
            if self.sizes[index] <= limits.GIB:  # past that, testing the checksum would delay every start
                for _ in chunks(stream):
                    pass
            return self._packed(index)

    def _packed(self, index: int) -> Blob:
        offset = self.offsets[index]
        signature, *lengths = ZIP_LOCAL_HEADER.unpack(self.archive.read(offset, ZIP_LOCAL_HEADER.size))
        if signature != b"PK\x03\x04":
            raise zipfile.BadZipFile("its header is damaged")
        start = offset + ZIP_LOCAL_HEADER.size + sum(lengths)
        return self.archive.part(self.describe(index), start, self.packed_sizes[index])

    def _open(self, index: int) -> zipfile.ZipExtFile:
        member = zipfile.ZipInfo(self.paths[index])
        member.file_size, member.compress_size = self.sizes[index], self.packed_sizes[index]
        member.CRC, member.compress_type = self.checksums[index], self.methods[index]
        return zipfile.ZipExtFile(self._packed(index).stream(), "r", member, None, True)


def _zip_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & ZIP_UTF8_NAMES:  # macOS writes UTF-8 without saying so
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode("utf-8")
    return name.replace("\\", "/")  # PowerShell writes backslashes
