import json

import numpy as np

from energy_models.data import Subset, fashion_mnist, take


def test_take_stacks_dicts_bare_arrays_and_rows_of_an_array():
    rows = np.arange(12).reshape(4, 3)
    indices = np.array([3, 0, 3])
    np.testing.assert_array_equal(take([{"x": row} for row in rows], indices)["x"], rows[indices])
    np.testing.assert_array_equal(take(list(rows), indices), rows[indices])
    np.testing.assert_array_equal(take(rows, indices), rows[indices])
    assert take([{"x": row} for row in rows], []).get("x").shape == (0, 3)


def test_a_subset_keeps_its_order_and_the_fast_path():
    class OnlyBatches:
        def take(self, indices):
            return {"x": indices * 10}

    assert take(Subset(OnlyBatches(), [5, 2, 7]), [2, 0])["x"].tolist() == [70, 50]
    letters = Subset("abcdef", [5, 2])
    assert (len(letters), letters[0]) == (2, "f")


def test_fashion_mnist():
    data = fashion_mnist()
    summary = json.loads(json.dumps(data.summary()))
    assert summary["splits"] == {"train": 6000, "test": 1000}
    assert (summary["examples"], summary["classes"], summary["shape"]) == (7000, 10, [28, 28, 1])
    assert summary["class_names"][9] == "Ankle boot"
    example, batch = data.splits["test"][7], take(data.splits["test"], [7, 8])
    assert (example["image"].dtype, example["label"].dtype, example["label"].shape) == (
        "float32",
        "int32",
        (),
    )
    np.testing.assert_array_equal(example["image"], batch["image"][0])
