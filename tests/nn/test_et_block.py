import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import energy_models as em
from energy_models.nn import ETBlock, Transformer
from energy_models.nn.et_taps import tapped_step
from energy_models.nn.taps import untapped


class Anchor(nnx.Module):
    def __init__(self):
        self.centre = nnx.Param(jnp.ones(8))

    def __call__(self, g):
        return jnp.sum((g - self.centre[...]) ** 2)


def block(**options):
    return ETBlock(**{"dim": 8, "heads": 2, "steps": 3, "rngs": nnx.Rngs(0), **options})


def test_the_authors_block(reference, assert_close, float64):
    r = reference("et_block")
    et = ETBlock(12, 3, 5, 24, param_dtype=jnp.float64, rngs=nnx.Rngs(0))
    et.wq[...], et.wk[...], et.memories[...] = map(jnp.asarray, (r["wq"], r["wk"], r["xi"]))
    et.log_gamma[...], et.delta[...] = jnp.log(r["gamma"]), jnp.asarray(r["delta"])
    assert_close(et.energy(r["g0"]), {"attention": r["e_attention"], "memory": r["e_hopfield"]})
    assert_close(et(r["x0"]), r["x_final"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"terms": {"anchor": Anchor(), "items": Anchor()}},
        {"memory": "logsumexp", "learn_beta": True, "self_attention": False},
        {"memory": "gelu", "step": em.Backtracking(0.1)},
        {"dtype": jnp.bfloat16, "heads": 0},
        {"key_term": False, "memories": 0},
    ],
)
def test_every_parameter_trains_and_every_term_has_a_curve(options, rng):
    et, x = block(**options), rng.normal(size=(5, 8))
    gradient = jax.jit(jax.grad(lambda et: jnp.sum(et(x) ** 2)))(et)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradient))
    run = et.descend(x)
    assert run.terms.keys() == et.energy(et.norm(x)).keys() >= options.get("terms", {}).keys()
    assert run.promised == options.get("key_term", True)


def test_training_cannot_make_the_gain_negative():
    et = block()
    for _ in range(5):
        et = optax.tree.add_scale(et, -10.0, jax.grad(lambda et: et.norm.gamma)(et))
    assert 0 < et.norm.gamma < 1e-3


@pytest.mark.slow
def test_without_the_key_term_the_update_is_ordinary_attention(rng, assert_close):
    et, x = block(heads=1, memories=0, key_term=False, steps=1, step=1.0), rng.normal(size=(5, 8))

    def by_hand(x):
        q, k = et.norm(x) @ et.wq[0], et.norm(x) @ et.wk[0]
        return x + jax.nn.softmax(q @ k.T / 8**0.5) @ k @ et.wq[0].T

    assert_close(et(x), by_hand(x), 1e-5)
    assert_close(jax.jacrev(et)(x), jax.jacrev(by_hand)(x), 1e-5)


def test_padding_leaves_the_other_tokens_alone(rng, assert_close):
    et, x = block(), rng.normal(size=(5, 8))
    padded, alone = et.descend(x, valid=np.arange(5) < 3), et.descend(x[:3])
    assert_close((padded.state[:3], padded.energy), (alone.state, alone.energy), 1e-5)


@pytest.mark.parametrize("kind", [ETBlock, Transformer])
def test_flops_agree_with_the_compiler(kind):
    model = kind(256, 4, **{"steps" if kind is ETBlock else "depth": 1}, rngs=nnx.Rngs(0))
    counted = jax.jit(lambda model, x: model(x)).lower(model, jnp.ones((128, 256))).cost_analysis()["flops"]
    assert model.flops(128) == pytest.approx(counted, rel=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 0, "memories": 0}, "needs an energy"),
        ({"terms": {"memory": Anchor()}}, "'memory' is taken"),
        ({"terms": {"mine": 3}}, "must be a module or function"),
        ({"memory": "softmax"}, "memory must be one of"),
        ({"beta": -1.0}, "beta must be finite and positive"),
        ({"dim": 6}, r"x must have shape \(N, D=6\), got \(5, 8\)"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        block(**options)(jnp.ones((5, 8)))


@pytest.mark.slow
def test_without_the_key_term_even_small_steps_rise(rng):
    def rises(key_term):
        et = block(memories=0, key_term=key_term, steps=1500, step=0.02)
        return np.mean(~em.check_monotone(jax.vmap(et.descend)(x)).ok)

    x = rng.normal(size=(16, 5, 8))
    assert rises(True) == 0
    assert rises(False) > 0.5


def test_beta_is_the_learned_value():
    block = em.nn.ETBlock(4, heads=2, beta=0.5, learn_beta=True, rngs=nnx.Rngs(0))
    block.log_beta[...] = jnp.log(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose(block.beta, [1, 2], rtol=1e-6)


def test_the_activation_can_be_overridden():
    run = em.nn.ETBlock(4, heads=1, steps=1, rngs=nnx.Rngs(0)).descend(jnp.eye(4), activation=None)
    np.testing.assert_array_equal(run.activation, run.state)


def test_a_term_that_cannot_take_padding_is_told_how():
    block = em.nn.ETBlock(4, heads=0, terms={"own": lambda g: jnp.sum(g)}, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"'own' must take \(g, \*, valid=None"):
        block.energy(jnp.eye(4), valid=jnp.ones(4, bool))


def test_an_energy_cannot_hide_in_the_model_that_checks_none():
    with pytest.raises(TypeError, match="an ImageET takes an ETBlock"):
        em.nn.ImageCompleter((4, 4, 1), 2, em.nn.ETBlock(4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "deviation"),
    [({"attention": "distance"}, 0.3), ({"attention": "student"}, 0.1), ({"repel": True}, 0.03)],
)
def test_the_default_step_never_rises_and_is_the_plain_one_where_that_does_not(options, deviation, rng, assert_close):
    x = np.repeat([deviation, 3], 8)[:, None, None] * rng.normal(size=(16, 16, 32))
    default, plain = (ETBlock(32, heads=4, step=step, **options, rngs=nnx.Rngs(0)).descend(x) for step in (None, 0.1))
    fell = np.asarray(em.check_monotone(plain).ok)
    assert 0 < fell.sum() < 16
    em.assert_monotone(default)
    assert (default.energy[:, -1] < default.energy[:, 0]).all()
    assert_close(default.state[fell], plain.state[fell], 1e-4)


def test_the_papers_block_and_a_concave_energy_take_the_plain_step():
    def searches(model, **keywords):
        traced = jax.make_jaxpr(lambda x: model(x, **keywords))(jnp.ones((5, 8)))
        return (
            jax.make_jaxpr(lambda x: model(x, step=0.1, **keywords))(jnp.ones((5, 8))).pretty_print()
            != traced.pretty_print()
        )

    assert block().step == block(key_term=False, attention="distance").step == 0.1
    assert searches(block(relative=True))
    assert not searches(block(relative=True), key_tokens=jnp.ones((5, 8)))
    assert not searches(em.nn.CausalET([block(relative=True)]))
    assert searches(em.nn.CausalET([block(repel=True)]))


@pytest.mark.slow
def test_a_step_that_is_opened_is_shortened_as_the_blocks_own(rng, assert_close):
    et, x = block(attention="distance", memories=0, steps=1), 0.05 * rng.normal(size=(4, 5, 8)).astype(np.float32)
    run = et.descend(x)
    assert run.step_sizes.min() < 0.1
    assert_close(tapped_step(et, x, untapped), run.state, 1e-4)
