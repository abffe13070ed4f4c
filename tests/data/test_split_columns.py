"""However a table names its splits, each row gets the same one."""

import pytest

from energy_models.data.split_columns import given_splits
from energy_models.data.tables import read_rows
from energy_models.errors import InputError

SHORT = {"train": "t", "validation": "v", "test": "x", "": "-"}


def read(text, ignored=()):
    lines = [f"{row or 'id'},{line}" for row, line in enumerate(text.split())]
    table = read_rows("\n".join(lines).encode(), "t.csv", "utf-8").with_header(["id"])
    found = given_splits(table, [at for at, title in enumerate(table.header) if title not in ignored])
    return None if found.rows is None else "".join(SHORT[split] for split in found.rows), found.columns


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("split train VAL Test NA", "tvx-"),
        ("Data_Split train_set dev holdout", "tvx"),
        ("phase train train", "tt"),
        ("Usage Training PublicTest PrivateTest", "tvx"),
        ("anything test train", "xt"),
        ("fold train test", "tx"),
        ("is_valid False False True", "ttv"),
        ("isTest 0.0 1.0", "tx"),
        ("ISTRAIN yes no", "tx"),
        ("is_training_image 1 0", "tx"),
        ("is_val,is_test 0,0 1,0 0,1", "tvx"),
        ("train_mask,test_mask 1,0 0,0 0,1", "t-x"),
        ("train,test 1,0 0,1", "tx"),
        ("split,is_test train,0 test,1", "tx"),
    ],
)
def test_splits(text, expected):
    assert read(text) == (expected, list(range(1, text.split()[0].count(",") + 2)))


@pytest.mark.parametrize(
    "text",
    ["phase 0.5 1.5", "vehicle train bus", "path train/a test/b", "fold_change 1 2", "is_valid 1 1", "test 3.5 7"],
)
def test_other_columns_stay_free(text):
    assert read(text) == (None, [])


def test_folds_are_claimed_and_give_no_split():
    assert read("kfold 0 1 2") == (None, [1])


@pytest.mark.parametrize(
    ("text", "message", "mended", "expected"),
    [
        ("split 0 1", "'0' is not train, val or test", "split train test", "tx"),
        ("is_test 0 2", "'2' is not true or false", "is_test 0 1", "tx"),
        ("is_valid 1 1 0", "rename it is_validation", "is_validation 1 1 0", "vvt"),
        ("test 1 0", "rename it is_test", "is_test 1 0", "xt"),
        ("is_test,set 1,train 0,test", "says test, and column 'set' says train", "is_test,set 0,train 1,test", "tx"),
    ],
)
def test_the_advice_for_an_unclear_column_works(text, message, mended, expected):
    with pytest.raises(InputError, match=f"{message}.*--ignore-columns"):
        read(text)
    assert read(mended)[0] == expected
    assert 1 not in read(text, ignored=text.split()[0].split(",")[:1])[1]
