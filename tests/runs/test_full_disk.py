"""A write that fails for lack of space stops the run, loses no checkpoint, and the same call resumes."""

import builtins
import errno
import os
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import tensorstore
from flax import nnx

import energy_models as em
from energy_models.errors import TrainingError
from energy_models.runs import metrics
from energy_models.runs.folder import RunFolder

INPUTS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
DATA = {"x": INPUTS, "y": INPUTS.sum(axis=1, keepdims=True)}


@dataclass(frozen=True, kw_only=True)
class Line(em.Task):
    steps: int = 6
    batch_size: int = 4
    checkpoint_every: int = 2

    def build(self, facts, rngs):
        return nnx.Linear(3, 1, rngs=rngs)

    def loss(self, model, batch, key):
        return ((model(batch["x"] + 0.1 * jax.random.normal(key, batch["x"].shape)) - batch["y"]) ** 2).mean()


def assert_same_run(run, expected):
    jax.tree.map(np.testing.assert_array_equal, nnx.state(run.model), nnx.state(expected.model))
    assert (run.path / "metrics.jsonl").read_bytes() == (expected.path / "metrics.jsonl").read_bytes()
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4, 5, 6]


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def failing(function, *marks):
    """`function`, out of space whenever its first argument mentions all of `marks`."""

    def call(target, *arguments, **options):
        if all(mark in str(target) for mark in marks):
            no_space()
        return function(target, *arguments, **options)

    return call


def tear_the_last_append(patch):
    def torn(path, *arguments, **options):
        file = open(path, *arguments, **options)  # noqa: SIM115
        write_all = file.writelines

        def write_half(lines):
            if any('"step": 6' in line for line in lines):
                file.write("".join(lines)[:-20])
                no_space()
            write_all(lines)

        file.writelines = write_half
        return file

    patch.setattr(metrics, "open", torn, raising=False)


FAULTS = {
    "folder": lambda patch: patch.setattr(os, "mkdir", failing(os.mkdir, "checkpoints/6")),
    "arrays": lambda patch: patch.setattr(tensorstore, "open", failing(tensorstore.open, "checkpoints/6", "progress")),
    "metadata": lambda patch: patch.setattr(builtins, "open", failing(open, "checkpoints/6", "/_METADATA")),
    "metrics": tear_the_last_append,
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return em.fit(Line(), DATA, out=tmp_path_factory.mktemp("unbroken"))


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_full_disk_loses_no_checkpoint(fault, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        FAULTS[fault](patch)
        with pytest.raises(TrainingError, match="No space left"):
            em.fit(Line(), DATA, out=tmp_path)
    assert {name for name in os.listdir(tmp_path / "checkpoints") if name.isdigit()} == {"2", "4"}
    assert_same_run(em.fit(Line(), DATA, out=tmp_path), unbroken)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["4", "6"]


def test_no_room_for_the_checkpoints_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "mkdir", failing(os.mkdir, f"{tmp_path}/checkpoints"))
    with pytest.raises(TrainingError, match="No space left"):
        em.fit(Line(), DATA, out=tmp_path)


def test_a_failed_write_keeps_the_old_file_and_frees_its_space(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    folder.write("notes", "old")
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(TrainingError, match="No space left"):
        folder.write("notes", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "old"}
