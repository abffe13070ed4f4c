"""What only the Pallas kernels need. test_attention.py compares the TPU's form with the formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import energy_models as em
from energy_models.energies import attention
from energy_models.kernels import pallas


def gradient_and_curvature(implementation, g, w, direction, **options):
    def energy(g):
        return attention(g, w[0], w[1], 0.5, implementation=implementation, **options)

    value, pull_back = jax.vjp(jax.value_and_grad(energy), g)
    return *value, *pull_back((jnp.zeros_like(value[0]), direction))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def fold(fn, own, other, mask, starts):
        return pallas._call(fn, starts, pallas.Tiling(64, 32), False, {"interpret": True}, own, other, mask)

    monkeypatch.setattr(pallas, "_fold", fold)


@pytest.mark.slow
@pytest.mark.parametrize(  # no other test has these shapes, so no trace is shared
    ("tokens", "hiding"), [(131, ("mask", "valid", "self_attention")), (133, ("mask",)), (135, ()), (160, ())]
)
def test_the_gpus_form_equals_the_formula(tokens, hiding, as_on_a_gpu, rng, assert_close, float64):
    inputs = (rng.normal(size=(tokens, 6)), rng.normal(size=(2, 3, 6, 20)) / 4, rng.normal(size=(tokens, 6)))
    mask = (rng.random((3, tokens, tokens)) < 0.3) & (rng.random((tokens, 1)) < 0.9)
    options = {"mask": mask, "valid": rng.random(tokens) < 0.9, "self_attention": False}
    run = functools.partial(gradient_and_curvature, **{name: options[name] for name in hiding})
    assert_close(*(jax.jit(run, static_argnums=0)(name, *inputs) for name in ("pallas", "reference")))


def test_bfloat16_accumulates_in_float32(rng, assert_close):
    inputs = [jnp.asarray(rng.normal(size=shape) / 2, jnp.bfloat16) for shape in ((600, 8), (2, 2, 8, 4), (600, 8))]
    run = jax.jit(gradient_and_curvature, static_argnums=0)
    found, exact = run("pallas", *inputs), run("reference", *(array.astype(jnp.float32) for array in inputs))
    assert found[0].dtype == jnp.float32
    assert_close(found[0], exact[0], 1e-4)
    assert_close([array.astype(jnp.float32) for array in found[1:]], list(exact[1:]), 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(("tokens", "dtype", "masked"), [(197, jnp.float32, True), (4100, jnp.bfloat16, False)])
def test_a_batched_training_step_lowers_without_a_square_array(platform, tokens, dtype, masked):
    def loss(w, x, mask):
        def energy(g):
            return attention(g.astype(dtype), *w.astype(dtype), 0.1, mask=mask, implementation="pallas")

        return jax.vmap(lambda x: em.descend(energy, x, steps=2, activation=em.LayerNorm()).state)(x).sum()

    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((2, 3, 96, 48), (2, tokens, 96))]
    mask = np.stack(3 * [np.tri(tokens, dtype=bool)]) if masked else None
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")]
    try:
        program = jax.export.export(jax.jit(jax.grad(loss)), platforms=[platform], disabled_checks=unchecked)
        with jax.default_matmul_precision("high"):
            text = program(*shapes, mask).mlir_module()
    except RuntimeError as error:
        if "No supported GPU devices" not in str(error):
            raise
        pytest.skip(f"jax {jax.__version__} lowers a GPU kernel only where there is a GPU")
    assert text.count("tpu_custom_call" if platform == "tpu" else "xla.gpu.triton") >= 4
    assert masked or f"{tokens}x{tokens}" not in text
