"""Text and names in any encoding are read as they were written, or refused with their line."""

import os

import pytest

from energy_models.data import open_bags, open_graphs, open_images, open_questions, open_text
from energy_models.data.text import decode
from energy_models.errors import InputError

TEXT = "Zoë\ncafé"


@pytest.mark.parametrize(
    "content",
    [TEXT.encode()[:-1], "Zoë\n".encode() + "café".encode("cp1252"), b"\xef\xbb\xbfZoe\ncaf\xe9"],
    ids=["cut", "joined", "marked"],
)
def test_one_fault_does_not_garble_all_of_utf8(content):
    with pytest.raises(InputError, match=r"a\.txt, line 2: is UTF-8 that is cut short"):
        decode(content, "a.txt")


def test_windows_1252_may_hold_a_pair_that_is_also_utf8():
    text = "«CAFÉ» à Zoë"
    assert decode(text.encode("cp1252"), "a.txt") == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_lists_of_names(pack, png, encoding):
    names = ("café", *"bcdefghij")
    cifar = pack({"data_batch_1.bin": bytes(3073), "batches.meta.txt": "\r\n".join(names).encode(encoding)}, "cifar")
    assert open_images(cifar).classes == names
    lists = {"annotations/trainval.txt": b"pug_1 1", "annotations/test.txt": '"é_1";2\r\n;\r\n'.encode(encoding)}
    pets = pack({"images/pug_1.png": png(0), "images/é_1.png": png(1), **lists})
    assert open_images(pets).summary()["splits"] == {"train": 1, "test": 1}


def test_joined_files_of_questions(pack):
    pair = "What is 1 + 1?\n2\n"
    joined, plain = pack({"q.txt": pair.encode("utf-8-sig") * 2}, "a"), pack({"q.txt": pair.encode() * 2}, "b")
    assert open_questions(joined).digest == open_questions(plain).digest


def test_a_class_whose_name_is_not_utf8_can_be_shown(pack, png):
    archive = pack({"caf\udce9/a.png": png(0), "thé/b.png": png(1)}, "a.tar")
    assert open_images(archive).classes == ("caf\\xe9", "thé")


@pytest.mark.parametrize("reader", [open_bags, open_graphs, open_images, open_questions, open_text])
def test_every_reader_refuses_what_is_no_file(tmp_path, reader):
    os.mkfifo(tmp_path / "pipe")
    causes = {tmp_path / "pipe": "is a pipe", tmp_path / "gone": "no such file", "": "no such file"}
    for source, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            reader(source)
