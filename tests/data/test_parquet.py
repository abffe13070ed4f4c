"""Images inside Parquet."""

import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from energy_models.data import open_images
from energy_models.data.opening import open_any
from energy_models.data.options import reading_formerly
from energy_models.errors import InputError
from tests.data.damage import assert_named, damaged, refusals
from tests.data.test_folders import TEST, TRAIN, contents


def parquet(images, labels, names=("x", "y")):
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    columns = {"image": [{"bytes": content, "path": "a.png"} for content in images], "label": labels}
    table, buffer = (
        pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}),
        io.BytesIO(),
    )
    pyarrow.parquet.write_table(table, buffer, row_group_size=1)
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["set", "set.zip"])
def test_parquet_as_hugging_face_stores_it(pack, png, name):
    files = {
        "data/train-00000-of-00002.parquet": parquet([png(0)], [0]),
        "data/train-00001-of-00002.parquet": parquet([png(1)], [1]),
        "data/validation-00000-of-00001.parquet": parquet([png(2), png(3)], [0, 1]),
        "data/test-00000-of-00001.parquet": parquet([png(4)], [-1]),
    }
    data = open_any(pack({**files, "preview.png": png(9), "README.md": b"# A set"}, name))
    assert (data.kind, contents(data)) == ("parquet", {"train": TRAIN, "validation": TEST, "test": [(4, None)]})
    assert data.digest == open_images(pack(files, "bare")).digest


def test_parquet_that_cannot_be_used(pack, png, saved, rng):
    with pytest.raises(InputError, match="Parquet files of the same split"):
        open_images(pack({f"{config}/train.parquet": parquet([png(0)], [0]) for config in "ab"}, "configs"))
    with pytest.raises(InputError, match=r"a\.parquet: is a table without images"):
        open_images(pack({"a.parquet": saved("parquet", "u,w\n1,2\n"), "preview.png": png(0)}, "table"))
    path = pack({"a.parquet": parquet([png(0), png(1)], [0, 1])}) / "a.parquet"
    assert_named(refusals(path, lambda: contents(open_images(path)), rng, [damaged], 60), path)


@pytest.fixture
def single(tmp_path, png):
    """One file of four images, after the columns given."""

    def write(**columns):
        images = [{"bytes": png(level), "path": None} for level in range(4)]
        pyarrow.parquet.write_table(pa.table({"label": list("xyxy"), **columns, "picture": images}), tmp_path / "a")
        return tmp_path / "a"

    return write


@pytest.mark.parametrize(
    "columns", [{"split": ["train", "train", "test", "test"]}, {"is_train": [True, True, False, False]}]
)
def test_a_column_gives_the_splits(single, columns):
    assert contents(open_images(single(**columns))) == {"train": TRAIN, "test": TEST}
    with reading_formerly():
        assert contents(open_images(single(**columns))) == {"train": TRAIN + TEST}


def test_labels_keep_their_type_and_gaps_are_named(single):
    data = open_images(single(label=["NA", "01", None, "1"], age=[1, 2, 3, 4]))
    assert contents(data) == {"train": [(0, "NA"), (1, "01"), (3, "1")]}
    assert ["'age'" in data.unused[0], "1 of the train images have no label" in data.unused[1]] == [True, True]
    withheld = single(label=[0, 1, -1, -1], is_test=[0, 0, 1, 1])
    assert contents(open_images(withheld)) == {"train": [(0, "0"), (1, "1")], "test": [(2, None), (3, None)]}


def test_groups(single):
    source = single(patient_id=[7, 8, 7, 9], is_test=[1, 0, 0, 0])
    with pytest.raises(InputError, match=r"--group-column 'patient_id'.*--ignore-columns 'patient_id'"):
        open_images(source)
    groups = open_images(source, group_column="patient_id").groups
    assert (list(groups["train"]), list(groups["test"])) == (["8", "7", "9"], ["7"])
    assert open_images(source, ignore_columns=["patient_id"]).groups == {}


@pytest.mark.parametrize("labels", [[[0], [2], [0], [2]], [[1, 0, 0], [0, 0, 1]] * 2])
def test_a_list_that_names_one_class(single, labels):
    assert [name for _, name in contents(open_images(single(label=labels)))["train"]] == list("0202")


def test_a_list_of_several_classes_is_refused(single):
    source = single(label=[[0], [1, 2], [0], [2]], animal=list("xyxy"))
    with pytest.raises(InputError, match=r"example 1: column 'label' holds a list.*--label-column.*--ignore-columns"):
        open_images(source)
    assert contents(open_images(source, label_column="animal")) == {"train": TRAIN + TEST}
    assert open_images(source, ignore_columns=["label"]).classes == ()


def test_masks_are_neither_images_nor_labels(single, png):
    others = [{"bytes": png(9), "path": None}] * 4
    data = open_images(single(label=others))
    assert contents(data) == {"train": [(level, None) for level in range(4)]}
    assert "'label'" in data.unused[0]
    with pytest.raises(InputError, match=r"depth and picture could each be the image.*--ignore-columns"):
        open_images(source := single(depth=others))
    assert contents(open_images(source, ignore_columns=["depth"])) == {"train": TRAIN + TEST}


@pytest.mark.parametrize(("present", "missing"), [((0, 2), 1), ((0, 1), 2), ((1, 3), 2)])
def test_a_missing_shard_is_named(pack, png, present, missing):
    files = {f"train-{at:05}-of-00003.parquet": parquet([png(at)], [0]) for at in present}
    with pytest.raises(InputError, match=f"number {missing} is missing. Add the rest.*take -of- out"):
        open_images(pack(files))
    assert "without the other shards" in open_images(pack(files, "one") / min(files)).unused[0]
    whole = files | {f"train-{missing:05}-of-00003.parquet": parquet([png(missing)], [0])}
    renamed = {name.replace("-of-", ""): content for name, content in files.items()}
    assert [len(open_images(it).splits["train"]) for it in (pack(whole, "w"), pack(renamed, "r"))] == [3, 2]


def test_files_that_number_their_classes_differently_are_refused(pack, png):
    files = {"train.parquet": parquet([png(0), png(1)], [0, 1]), "test.parquet": parquet([png(2)], [0], ("y", "x"))}
    with pytest.raises(InputError, match=r"test\.parquet: numbers its classes otherwise"):
        open_images(pack(files))
