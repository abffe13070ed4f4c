import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import energy_models as em
from energy_models.data import digests, open_images, take
from energy_models.errors import InputError
from energy_models.runs.recipes import read_recipe

PACKINGS = ["data", "data.zip", "data.tar", "data.tar.gz", "data.tar.xz", "data.tar.bz2"]
TRAIN, TEST = [(0, "x"), (1, "y")], [(2, "x"), (3, "y")]


def contents(data):
    """For each split, every example's grey level and class name."""
    return {
        split: [(round(e["image"][0, 0, 0] * 255), data.classes[e["label"]] if "label" in e else None) for e in source]
        for split, source in data.splits.items()
    }


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("a b", {"train": [(0, None), (1, None)]}),
        ("wrap/only/a wrap/only/b", {"train": [(0, None), (1, None)]}),
        ("cat/a cats/deep/b", {"train": [(0, "cat"), (1, "cats")]}),
        ("bus/a train/b", {"train": [(0, "bus"), (1, "train")]}),
        ("test/cat/a test/dog/b", {"train": [(0, "cat"), (1, "dog")]}),
        ("Train/a val/b testing/c", {"train": [(0, None)], "validation": [(1, None)], "test": [(2, None)]}),
        ("w/train/x/a w/train/y/b w/test/y/c", {"train": [(0, "x"), (1, "y")], "test": [(2, "y")]}),
        ("train/x/a train/y/b test/images/c", {"train": [(0, "x"), (1, "y")], "test": [(2, None)]}),
        ("train/x/a train/y/b test/images/1/c test/images/2/d", {"train": TRAIN, "test": [(2, None), (3, None)]}),
        ("train/x/a train/y/b test/y/1/c test/y/2/d", {"train": TRAIN, "test": [(2, "y"), (3, "y")]}),
        ("x/train/a y/train/b x/test/c y/test/d", {"train": TRAIN, "test": TEST}),
        ("x/1/a y/2/b", {"train": TRAIN}),
        ("train/x/a train/y/b test/X/c test/Y/d", {"train": TRAIN, "test": TEST}),
        ("train/x/a train/y/b test/Y/c", {"train": TRAIN, "test": [(2, "y")]}),
        ("train/01/a train/02/b test/1/c test/2/d", {"train": [(0, "01"), (1, "02")], "test": [(2, "01"), (3, "02")]}),
        ("mask/1 no_mask/1", {"train": [(0, "mask"), (1, "no_mask")]}),
        ("a_mask b", {"train": [(0, None), (1, None)]}),
        ("1/2/a 1/3/b 2/1/c 2/3/d 3/e", {"train": [(0, "1"), (1, "1"), (2, "2"), (3, "2"), (4, "3")]}),
    ],
)
def test_layouts(pack, png, paths, expected):
    files = {f"{path}.png": png(level) for level, path in enumerate(paths.split())}
    assert contents(open_images(pack(files))) == expected


@pytest.mark.parametrize(
    "folders",
    [
        "seg_train seg_test",
        "training_set test_set",
        "train eval",
        "seg_train/seg_train seg_test/seg_test",
        "train/train test/test",
        "train/images test/images",
        "data/TrainImages data/holdout",
    ],
)
def test_sibling_folders_with_the_same_classes_are_splits(pack, png, folders):
    paths = [f"{folder}/{name}/a.png" for folder in folders.split() for name in "xy"]
    source = pack({path: png(level) for level, path in enumerate(paths)})
    assert contents(open_images(source)) == {"train": TRAIN, "test": TEST}


@pytest.mark.parametrize(
    ("examples", "companions", "named"),
    [
        ("flowers/x/a flowers/y/b", "flowers/flowers/x/a flowers/flowers/y/b", "flowers/flowers: its 2 images"),
        ("train/x/a train/y/b test/x/c", "set/train/x/a set/train/y/b set/test/x/c", "set: its 3 images"),
        ("pics/a pics/b", "pics/pics/a pics/pics/b", "a second copy"),
        ("images/a images/b", "masks/a masks/b", "masks: its 2 images"),
        ("x/images/a y/images/b", "x/masks/a y/masks/b", "y/masks"),
        ("train/a train/b test/c", "train_masks/a_mask train_masks/b_mask", "train_masks"),
        ("JPEGImages/a", "SegmentationClass/a", "SegmentationClass"),
        ("x/a y/b", "x/a_mask x/a_mask_1 y/b-SEG", "3 masks"),
    ],
)
def test_masks_and_nested_copies_are_named_and_change_nothing(pack, png, examples, companions, named):
    clean = {f"{path}.png": png(0) for path in examples.split()}
    data = open_images(pack(clean | {f"{path}.png": png(0) for path in companions.split()}))
    assert data.digest == open_images(pack(clean, "clean")).digest
    assert named in " ".join(data.unused)


@pytest.mark.parametrize(
    ("kept", "doubtful", "message"),
    [
        ("x/a y/b", "more/x/c more/y/d", "more: holds folders with the names of those beside it.*Move it out"),
        ("x/a y/b", "masks/a masks/b", "masks: its images have the names of those.*move the folder out"),
        ("images/a", "depth/a", "images and depth would be classes. Move the folders"),
        ("cat/a dog/b", "Cat/c", "are 'Cat' and 'cat' one class"),
    ],
)
def test_a_folder_that_may_be_no_class_is_refused(pack, png, kept, doubtful, message):
    source = pack({f"{path}.png": png(0) for path in f"{kept} {doubtful}".split()}, "data.zip")
    with pytest.raises(InputError, match=f"{message}.*--plain-folders"):
        open_images(source)
    assert doubtful.partition("/")[0] in open_images(source, plain_folders=True).classes
    assert len(open_images(pack({f"{path}.png": png(0) for path in kept.split()})).splits["train"]) == len(kept.split())


def test_a_third_folder(pack, png, caplog):
    files = {f"{split}/{name}/a.png": png(0) for split in ("seg_train", "seg_test", "eval") for name in "xy"}
    data = open_images(pack({**files, "seg_pred/seg_pred/a.png": png(0)}))
    assert data.summary()["splits"] == {"train": 2, "validation": 2, "test": 2}
    assert "seg_pred" in caplog.text


def test_folders_of_unclear_roles_can_be_taken_as_classes(pack, png):
    source = pack({f"{name}/{place}/a.png": png(0) for name in "xy" for place in ("indoor", "outdoor")})
    with pytest.raises(InputError, match=r"x, y look like splits.*roles are unclear.*--plain-folders"):
        open_images(source)
    assert open_images(source, plain_folders=True).classes == ("x", "y")


def test_an_image_outside_the_class_folders_is_reported(pack, png, caplog):
    data = open_images(pack({"x/a.png": png(0), "y/b.png": png(1), "stray.png": png(2)}))
    assert (len(data.splits["train"]), data.classes) == (3, ())
    assert "stray.png" in caplog.text


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        ("train/a test/b extra/c", r"extra/c\.png.*outside"),
        ("train/x/a train/y/b other/c", "roles are unclear"),
        ("val/a test/b", "no train split"),
        ("", "no images"),
    ],
)
def test_unclear_layouts_are_refused(pack, png, paths, cause):
    with pytest.raises(InputError, match=cause):
        open_images(pack({f"{path}.png": png(0) for path in paths.split()}))


@pytest.mark.parametrize("name", PACKINGS)
def test_packing_clutter_and_accents_change_nothing(pack, png, name):
    clean = {"café/a b.PNG": png(1), "café/é": png(2), "thé vert/c.txt": png(3)}
    messy = {f"set/{unicodedata.normalize('NFD', path)}": clean[path] for path in reversed(clean)} | {
        "__MACOSX/set/._a.png": b"\0\5\26\7",
        "set/thé vert/._c.png": b"\0\5\26\7",
        "set/.DS_Store": b"\0\0\0\1Bud1",
        "set/.ipynb_checkpoints/a.png": png(9),
        "set/Thumbs.db": png(9),
        "set/README": b"BMW made none of these pictures",
    }
    data = open_images(pack(messy, name))
    assert contents(data) == {"train": [(1, "café"), (2, "café"), (3, "thé vert")]}
    assert data.summary() == open_images(pack(clean, "clean")).summary()


def test_the_digest_follows_pixels_labels_and_splits_but_not_the_size(pack, png):
    variants = [
        {"x/a.png": png(0), "y/b.png": png(1)},
        {"x/a.png": png(0), "y/b.png": png(2)},
        {"y/a.png": png(0), "x/b.png": png(1)},
        {"train/a.png": png(0), "test/b.png": png(1)},
    ]
    folders = [pack(files, f"data{number}") for number, files in enumerate(variants)]
    assert len({open_images(folder).digest for folder in folders}) == len(variants)
    assert open_images(folders[0], size=3).digest == open_images(folders[0]).digest


def test_default_size_and_channels(pack, png):
    grey = pack({"a.png": png(0, 4, 6), "b.png": png(1, 4, 6)}, "grey")
    mixed = pack({"a.png": png(51, 4, 6), "b.png": png((1, 2, 3), 9, 5)}, "mixed")
    assert open_images(grey).shape == (4, 6, 1)
    assert open_images(mixed, size=5, channels=1).splits["train"][1]["image"].shape == (5, 5, 1)
    batch = take(open_images(mixed).splits["train"], [0, 1])["image"]
    np.testing.assert_allclose(batch[0], np.full((64, 64, 3), 0.2), rtol=1e-6)


@pytest.mark.parametrize("name", ["data", "data.zip", "data.tar"])
@pytest.mark.parametrize("kept_bytes", [0, 4, 45])
def test_a_broken_image_is_named_at_opening(pack, png, name, kept_bytes):
    with pytest.raises(InputError, match=r"y/bad\.png"):
        open_images(pack({"x/good.png": png(0), "y/bad.png": png(1)[:kept_bytes]}, name))


def test_a_broken_image_outside_the_sample_is_named_when_read(pack, png, monkeypatch):
    monkeypatch.setattr(digests, "SAMPLED_FILES", 2)
    train = open_images(pack({"a.png": png(0), "b.png": b"<html>", "c.png": png(1)})).splits["train"]
    with pytest.raises(InputError, match=r"b\.png"):
        train[1]


def test_links_in_a_folder_are_followed_once_and_dangling_ones_named(pack, png):
    elsewhere, root = pack({"b.png": png(1)}, "elsewhere"), pack({"x/a.png": png(0)})
    (root / "y").symlink_to(elsewhere)
    (root / "x/loop").symlink_to(root)
    assert contents(open_images(root)) == {"train": [(0, "x"), (1, "y")]}
    (root / "x/gone.png").symlink_to(root / "nothing")
    with pytest.raises(InputError, match=r"gone\.png"):
        open_images(root)


@pytest.mark.parametrize("name", ["data", "data.zip", "data.tar.gz"])
def test_threads_read_the_right_examples(pack, png, name):
    train = open_images(pack({f"{level:02}.png": png(level) for level in range(50)}, name)).splits["train"]
    with ThreadPoolExecutor(8) as pool:
        levels = pool.map(lambda index: round(train[index % 50]["image"].max() * 255), range(400))
    assert list(levels) == list(range(50)) * 8


@pytest.fixture
def pets(png):
    photos = ["Bengal_1", "Bengal_2", "great_pyrenees_1", "great_pyrenees_10"]
    return {
        **{f"pets/images/{name}.jpg": png(level) for level, name in enumerate(photos)},
        **{f"pets/annotations/trimaps/{name}.png": png(99) for name in photos},
        "pets/images/Bengal_1.mat": b"MATLAB",
        "pets/annotations/trainval.txt": b"#Image CLASS-ID\nBengal_1 6 1 2\ngreat_pyrenees_10 16 2 10\n",
        "pets/annotations/test.txt": "\ufeffgreat_pyrenees_1 16 2 10\r\n\r\n".encode(),
    }


def test_pets_have_their_listed_splits_and_no_trimaps(pack, pets):
    assert contents(open_images(pack(pets))) == {
        "train": [(0, "Bengal"), (1, "Bengal"), (3, "great_pyrenees")],
        "test": [(2, "great_pyrenees")],
    }


def test_the_case_of_a_lists_name_does_not_move_test_pets_into_training(pack, pets):
    digest = open_images(pack(pets, "clean")).digest
    pets["pets/annotations/Test.TXT"] = pets.pop("pets/annotations/test.txt")
    assert open_images(pack(pets)).digest == digest


def test_a_listed_pet_that_is_missing_is_named(pack, pets):
    del pets["pets/images/Bengal_1.jpg"]
    with pytest.raises(InputError, match=r"trainval\.txt.*Bengal_1"):
        open_images(pack(pets))


def test_an_empty_list_of_pets_is_refused(pack, pets):
    with pytest.raises(InputError, match=r"test\.txt: lists no photos"):
        open_images(pack(pets | {"pets/annotations/test.txt": b""}))


@pytest.mark.parametrize(("version", "classes"), [(1, ("seg_test", "seg_train")), (2, ("x", "y"))])
def test_a_stored_recipe_reads_its_folders_as_it_did(pack, png, version, classes):
    source = pack({f"seg_{split}/{name}/a.png": png(0) for split in ("train", "test") for name in "xy"})
    (source / "config.toml").write_text(f"format = {version}\ndata = '{source}'")
    assert read_recipe(source / "config.toml").as_task(em.tasks.Classify).open_data().classes == classes
