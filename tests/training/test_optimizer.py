import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import energy_models as em
from energy_models.cli.flags import configure
from energy_models.training.settings import flatten, nested, override
from energy_models.training.unused_settings import require_all_used
from tests.toy import Toy, examples, weights

MUON = em.AdamW(learning_rate=0.01, warmup=0, weight_decay=0, muon=3)


class Mixed(nnx.Module):
    """The library's modules, Flax's, and bare parameters."""

    def __init__(self, rngs):
        term = em.nn.GlobalMemory(5, 6, 4, 3, rngs=rngs)
        block = em.nn.ETBlock(6, heads=2, memories=4, terms={"whole": term}, rngs=rngs)
        self.et = em.nn.ImageET((4, 4, 1), 2, block, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 6, rngs=rngs)
        self.conv, self.words = nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.Embed(5, 6, rngs=rngs)
        self.mix, self.pos_embed = (nnx.Param(jax.numpy.zeros((4, 6))) for _ in range(2))


# For each weight that Muon must train: the axes that become the rows of its matrix.
ROWS = {"et.encoder.kernel": [0], "et.decoder.kernel": [0], "et.body.wq": [1], "et.body.wk": [1], "mix": [0]}
ROWS |= {"et.body.memories": [0], "et.body.terms.whole.memories": [0], "et.body.terms.whole.projection": [0]}
ROWS |= {f"attention.{name}.kernel": [0] for name in ("query", "key", "value")}
ROWS |= {"attention.out.kernel": [2], "conv.kernel": [3]}


def by_name(model):
    return {".".join(map(str, path)): leaf[...] for path, leaf in nnx.to_flat_state(nnx.state(model, nnx.Param))}


def first_update(settings, gradient):
    optimizer = settings.build(10)
    return jax.jit(lambda slopes: optimizer.update(slopes, optimizer.init(slopes), slopes)[0])(gradient)


@pytest.mark.parametrize("form", ["flat, as in a task", "a module, as in a loop of one's own"])
def test_muon_orthogonalises_the_matrices_that_multiply_tokens_and_adamw_moves_the_rest(form, rng):
    shapes = nnx.eval_shape(lambda: Mixed(nnx.Rngs(0)))
    model = jax.tree.map(lambda like: np.float32(rng.normal(size=like.shape)), shapes)
    gradient = by_name(model)
    update = first_update(MUON, gradient) if form.startswith("flat") else by_name(first_update(MUON, model))
    assert ROWS.keys() < update.keys()
    for name, change in jax.device_get(update).items():
        if name not in ROWS:  # Adam's first step
            np.testing.assert_allclose(change, -0.01 * np.sign(gradient[name]), rtol=1e-2, err_msg=name)
            continue
        slope, change = (
            np.moveaxis(a, ROWS[name], [0]).reshape(a.shape[ROWS[name][0]], -1) for a in (gradient[name], change)
        )
        left, _, right = np.linalg.svd(slope, full_matrices=False)
        sizes = left.T @ change @ right.T / -0.03
        np.testing.assert_allclose(sizes, np.diag(np.diag(sizes)), atol=1e-3, err_msg=name)
        assert 0.6 < np.diag(sizes).min() <= np.diag(sizes).max() < 1.8, name


def test_heads_can_be_left_to_adamw(rng):
    gradient = {"wq": np.float32(rng.normal(size=(2, 4, 3)))}
    update = first_update(em.AdamW(learning_rate=0.01, warmup=0, weight_decay=0, muon=3, muon_heads=False), gradient)
    np.testing.assert_allclose(update["wq"], -0.01 * np.sign(gradient["wq"]), rtol=1e-2)


def test_mistakes():
    with pytest.raises(em.InputError, match=r"optimizer\.muon must be at least 0"):
        em.AdamW(muon=-1)
    with pytest.raises(em.InputError, match=r"optimizer\.muon_heads has no effect without optimizer\.muon"):
        require_all_used(Toy(optimizer=em.AdamW(muon_heads=False)))


@pytest.mark.parametrize("task", [em.tasks.Classify(optimizer=MUON, against=("vit",)), em.tasks.ETText(optimizer=MUON)])
def test_trained_baselines_get_the_same_optimiser(task):
    assert {baseline.optimizer for baseline in task.trained_baselines().values()} == {MUON}


SHARDED = """
import sys, energy_models as em
from tests.training.test_optimizer import MUON, Steady, examples

def interrupt(step, model, metrics):
    if step == 7:
        raise SystemExit

task = Steady(optimizer=MUON, model_shards=2, accumulate=2)
try:
    em.fit(task, examples(), out=sys.argv[1], callbacks=[interrupt])
except SystemExit:
    pass
"""


class Steady(Toy):
    """Without the noise in its loss, which each part of a batch would draw anew."""

    def loss(self, model, batch, key):
        return jax.numpy.mean((model.head(model.block(batch["x"])) - batch["y"]) ** 2)


@pytest.mark.slow
def test_a_sharded_run_in_parts_resumes_to_the_weights_of_a_plain_one(tmp_path):
    devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    subprocess.run([sys.executable, "-c", SHARDED, tmp_path / "cut"], env=os.environ | devices, check=True)
    assert not (tmp_path / "cut" / "results.json").exists()
    assert any((tmp_path / "cut" / "checkpoints").iterdir())
    resumed = em.fit(Steady(optimizer=MUON, accumulate=2), examples(), out=tmp_path / "cut")
    plain = em.fit(Steady(optimizer=MUON), examples(), out=tmp_path / "plain")
    for found, expected in zip(weights(resumed), weights(plain), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "muon"),
    [
        ("", 3),
        ("--optimizer.learning-rate 0.1", 3),
        ("--model.pretrained {} --optimizer.learning-rate 0.1", 0),
        ("--model.pretrained {} --optimizer.muon 3", 3),
    ],
)
def test_classify_trains_a_pretrained_model_by_muon_only_if_asked(flags, muon, small_checkpoint):
    task = configure("classify", None, flags.format(small_checkpoint("vit")).split())
    assert task.optimizer.muon == muon
    assert override(em.tasks.Classify(), nested(flatten(task))) == task
