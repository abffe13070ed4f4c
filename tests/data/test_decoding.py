import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from energy_models.data import open_images, read_image, take
from energy_models.data.options import reading_formerly
from energy_models.errors import InputError

ORANGE = (240, 120, 40)


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [
        ("RGB", "JPEG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGBA", "PNG"), ("P", "PNG"), ("P", "GIF"),
        ("RGB", "BMP"), ("RGB", "WEBP"), ("RGB", "PPM"),
    ],
)  # fmt: skip
def test_colour_survives_every_mode_under_a_wrong_suffix(tmp_path, mode, file_format):
    path = tmp_path / "picture.JPG"
    Image.new("RGB", (10, 8), ORANGE).convert(mode, palette=Image.Palette.ADAPTIVE).save(path, file_format)
    image = read_image(path)
    assert image.dtype == np.float32
    np.testing.assert_allclose(image, np.full((8, 10, 3), ORANGE) / 255, atol=0.02)


@pytest.mark.parametrize(
    ("value", "suffix", "expected"),
    [
        (np.uint8(51), "png", 0.2), (np.uint8(51), "gif", 0.2), (np.True_, "png", 1),
        (np.uint16(13107), "png", 0.2), (np.uint16(13107), "tif", 0.2), (np.uint16(13107), "pgm", 0.2),
        (np.uint16(100), "png", 100 / 65535), (np.float32(0.2), "tif", 0.2),
    ],
)  # fmt: skip
def test_grey_of_any_depth(tmp_path, value, suffix, expected):
    path = tmp_path / f"grey.{suffix}"
    Image.fromarray(np.full((4, 6), value)).save(path)
    np.testing.assert_allclose(read_image(path), np.full((4, 6, 1), expected), rtol=1e-5)
    np.testing.assert_allclose(read_image(path, size=2, channels=3), np.full((2, 2, 3), expected), rtol=1e-5)


def test_transparency_is_white(tmp_path):
    Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").tolist() == [[[1, 1, 1], [0, 0, 0]]]


@pytest.mark.parametrize("name", ["folder", "images.npy"])
def test_a_white_drawing_gets_a_black_ground(tmp_path, name):
    drawings = np.array([[[[255, 255, 255, 0], [level] * 3 + [255]]] * 2 for level in (255, 0)], np.uint8)
    np.save(tmp_path / "images.npy", drawings)
    (tmp_path / "folder").mkdir()
    for at, drawing in enumerate(drawings):
        Image.fromarray(drawing).save(tmp_path / "folder" / f"{at}.png")
    with reading_formerly():
        former = open_images(tmp_path / name)
    for data, expected in ((open_images(tmp_path / name), [[0, 1], [1, 0]]), (former, [[1, 1], [1, 0]])):
        assert take(data.splits["train"], [0, 1])["image"][:, 0, :, 0].tolist() == expected


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, rng, suffix, orientation):
    path = tmp_path / f"photo.{suffix}"
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(rng.integers(0, 256, (4, 6, 3), np.uint8)).save(path, exif=exif)
    with Image.open(path) as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored)) / np.float32(255)
    assert expected.shape == ((6, 4, 3) if orientation > 4 else (4, 6, 3))
    np.testing.assert_array_equal(read_image(path), expected)
    assert open_images(tmp_path).shape == expected.shape


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize("block", [b"not a TIFF header", b"II*\0", b"MM\0*\0\0", b"II*\0\x08\0\0\0\x05"])
def test_broken_exif_does_not_cost_the_photo(tmp_path, suffix, block):
    Image.new("RGB", (6, 4), ORANGE).save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0" + block)
    assert open_images(tmp_path).splits["train"][0]["image"].shape == (4, 6, 3)


def test_size_covers_and_crops_the_centre(tmp_path):
    stripes = np.zeros((20, 100), np.uint8)
    stripes[:, 30:70] = 255
    Image.fromarray(stripes).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png", size=10).min() == 1
    wide = read_image(tmp_path / "a.png", size=(4, 20))
    assert (wide.shape, wide[0, 0, 0], wide[0, 10, 0]) == ((4, 20, 1), 0, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [11_000, 20_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, png, side):
    content = bytearray(png(0))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(InputError, match=r"huge\.png.*too large.*100,000,000 pixels"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"size": 0}, "size"), ({"size": 2.5}, "size"), ({"channels": 2}, "channels"), ({}, r"a\.png.*No such")],
)
def test_bad_arguments(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        read_image(tmp_path / "a.png", **options)
