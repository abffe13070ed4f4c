from pathlib import Path
from typing import NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from energy_models.errors import InputError
from energy_models.hopfield import Memory

PATTERNS = np.float32([[1, 0], [3, 1], [0, 5]])
VALUES = {"name": ["one", "secret", "naïve\n"], "more": (np.eye(3, dtype=np.float32), None, {7: [True, False, True]})}


@pytest.fixture
def saved(tmp_path):
    Memory(PATTERNS, VALUES, capacity=5).remove(1).save(path := tmp_path / "new folder" / "memory.safetensors")
    return path


def assert_is_the_saved_memory(memory):
    assert (memory.indices.tolist(), memory.capacity) == ([0, 2], 5)
    assert memory.patterns.tolist() == [[1, 0], [0, 0], [0, 5], [0, 0], [0, 0]]
    assert memory.values["name"].tolist() == ["one", "", "naïve\n", "", ""]
    expected = (np.diag(np.float32([1, 0, 1, 0, 0]))[:, :3], None, {7: np.isin(range(5), [0, 2])})
    chex.assert_trees_all_equal(memory.values["more"], expected)
    assert memory.beta == pytest.approx(2 * np.log(2**25) / 26)
    grown = memory.add([1, 1], {"name": "new", "more": ([1, 2, 3], None, {7: True})})
    assert grown.indices.tolist() == [0, 2, 3]
    assert grown.beta == pytest.approx(2 * np.log(3 * 2**24))


@pytest.mark.slow
def test_a_loaded_memory_goes_on_as_the_saved_one_would(saved):
    assert_is_the_saved_memory(Memory.load(saved))
    assert b"secret" not in saved.read_bytes()


def test_a_file_of_format_1_opens():
    """Never write this file again: it stands for those that users have."""
    assert_is_the_saved_memory(Memory.load(Path(__file__).with_name("memory_format_1.safetensors")))


def test_a_given_beta_and_bfloat16_are_kept_and_an_earlier_memory_is_replaced(saved):
    Memory(PATTERNS.astype(jnp.bfloat16), beta=0.3).save(saved)
    memory = Memory.load(str(saved)).remove(0)
    assert (memory.beta, memory.patterns.dtype, memory.values) == (np.float32(0.3), jnp.bfloat16, None)
    assert memory.patterns[1:].tolist() == PATTERNS[1:].tolist()
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.slow
def test_an_empty_memory(saved):
    Memory(PATTERNS[:0]).save(saved)
    assert Memory.load(saved).add(PATTERNS, ["a", "b", "c"]).values[:3].tolist() == ["a", "b", "c"]


class Pair(NamedTuple):
    first: object
    second: object


def test_values_of_a_users_class_need_an_example(saved):
    Memory(PATTERNS, Pair([1, 2, 3], ["a", "b", "c"]), 1.0).save(saved)
    with pytest.raises(InputError, match=r"Pass values_like.*values\.first, values\.second"):
        Memory.load(saved)
    with pytest.raises(InputError, match="but values_like has"):
        Memory.load(saved, values_like=(0, 0))
    values = Memory.load(saved, values_like=Pair(0, 0)).values
    assert (values.first.tolist(), values.second.tolist()) == ([1, 2, 3], ["a", "b", "c"])


def test_damage_anywhere_is_reported(saved):
    whole = saved.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for content in [b"", whole[:20], whole[:-1], whole + b"0", *flipped]:
        saved.write_bytes(content)
        with pytest.raises(InputError, match=r"memory\.safetensors: "):
            Memory.load(saved)


def test_a_newer_file_another_file_and_no_file(saved):
    with safe_open(saved, "numpy") as file:
        metadata = file.metadata()
    save_file({"patterns": PATTERNS}, saved, metadata | {"format": "2"})
    with pytest.raises(InputError, match="has format 2, and this release reads format 1"):
        Memory.load(saved)
    save_file({"weights": PATTERNS}, saved)
    with pytest.raises(InputError, match=r"not one that Memory\.save wrote"):
        Memory.load(saved)
    with pytest.raises(InputError, match="is not replaced"):
        Memory(PATTERNS, VALUES, capacity=5).save(saved)
    with pytest.raises(InputError, match="missing"):
        Memory.load(saved.with_name("absent"))
