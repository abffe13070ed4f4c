"""A kernel of one's own as a block's attention, or among its terms: dense, on graphs and in a causal model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import energy_models as em
from energy_models.core.compilation import equations
from energy_models.energies import pairs
from energy_models.nn import CausalET, ETBlock, GraphBlock, KernelAttention, LanguageModel
from energy_models.nn.et_taps import tapped_step
from energy_models.nn.taps import untapped
from energy_models.nn.window import Window

slow = pytest.mark.slow
SOFTMAX = KernelAttention(jnp.dot, reduce="logsumexp")


def cosine(q, k, sharpness):
    """It is singular at the zeros of padding and of an empty cache."""
    return -jax.nn.softplus(sharpness * (q @ k) / jnp.sqrt((q @ q) * (k @ k)))


COSINE = KernelAttention(cosine, sharpness=2.0)


def filled(build):
    """A model with random weights, for which nothing is compiled."""
    rng = np.random.default_rng(0)
    model = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
    return jax.tree.map(lambda leaf: (0.4 * rng.normal(size=leaf.shape)).astype(jnp.result_type(float)), model)


def block(**options):
    return filled(lambda rngs: ETBlock(**{"dim": 4, "heads": 2, "memories": 0, "steps": 1} | options, rngs=rngs))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(pairs, "_block_size", lambda *_: 4)
    monkeypatch.setattr(pairs, "_edges_in_block", lambda *_: 4)


def dense(block, g, rng, **options):
    mask, valid = rng.random((2, 7, 7)) < 0.6, np.arange(7) != 2
    return block.energy(jnp.where(valid[:, None], g, np.nan), mask=mask, valid=valid, **options)["attention"]


def on_edges(block, g, rng):
    edges = {name: rng.normal(size=(15, 2)) for name in ("weights", "bias")} | {"mixing": rng.normal(size=(2, 2))}
    ends = rng.integers(0, 6, (2, 15))
    return GraphBlock(block).energy(g, *ends, **edges, edge_mask=np.arange(15) != 3, valid=np.arange(7) != 2)[
        "attention"
    ]


def causal(block, g, rng):
    part, heads = block.couplings["attention"]
    return part.in_context(heads, g, heads.keys(g[::-1]), Window(3, 7))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (dense, {"relative": True}),
        (on_edges, {}),
        (causal, {"relative": True}),
        pytest.param(lambda *inputs: dense(*inputs, per="head_token"), {}, marks=slow),
        pytest.param(lambda *inputs: dense(*inputs, per="head", key_tokens=inputs[1] ** 2), {}, marks=slow),
    ],
)
def test_softmax_as_a_kernel_is_the_built_in_with_every_option(form, options, small_blocks, rng, assert_close, float64):
    options = options | {"learn_beta": True, "repel": (True, False), "self_attention": False}

    @jax.jit
    def derivatives(block, g):
        def squared_slope(block, g):
            value, slope = jax.value_and_grad(lambda g: jnp.sin(form(block, g, np.random.default_rng(1))).sum())(g)
            return jnp.sum(slope**2), (value, slope)

        return jax.tree.leaves(jax.grad(squared_slope, (0, 1), has_aux=True)(block, g))

    g = rng.normal(size=(7, 4))
    assert_close(derivatives(block(attention=SOFTMAX, **options), g), derivatives(block(**options), g))


def test_edges_and_the_causal_window_give_what_their_mask_gives(rng, assert_close, float64):
    et, g = block(attention=COSINE, terms={"pull": COSINE}, self_attention=False), rng.normal(size=(5, 4))
    mask = np.tril(np.ones((5, 5), bool))
    receivers, senders = np.nonzero(mask)

    @jax.jit
    def forms(et):
        by_mask = et.energy(et.norm(g), mask=mask, per="token")
        twice = GraphBlock(et).energy(et.norm(g), senders, receivers, bias=np.full(15, np.log(2)))
        first = jax.tree.map(lambda curve: curve[:, 0], CausalET([et]).descend(g, steps=0)[0].terms)
        return by_mask, twice | {"attention": twice["attention"] / 2}, first, et.norm(g)

    by_mask, by_edges, causally, g = forms(et)
    assert_close([by_edges, causally], [by_mask, by_mask])
    unit = np.asarray(g) / np.linalg.norm(g, axis=1, keepdims=True)
    sharpness = et.terms["pull"].params["sharpness"].get_value()
    assert_close(by_mask["pull"], -np.tril(np.logaddexp(0, sharpness * (unit @ unit.T)), -1).sum(1))


@pytest.mark.slow
def test_no_later_symbol_changes_an_earlier_logit_and_the_cache_changes_none(small_blocks, rng, assert_close):
    def build(rngs):
        et = ETBlock(4, 2, memories=0, attention=COSINE, terms={"pull": COSINE}, steps=1, relative=True, rngs=rngs)
        return LanguageModel(5, CausalET([et]), window=6, rngs=rngs)

    model, symbols, read = filled(build), rng.integers(0, 5, 7), jax.jit(LanguageModel.trace)
    before = read(model, symbols)
    empty = jax.tree.map(np.zeros_like, before.cache)
    for place in range(1, 7):
        after = np.asarray(read(model, np.where(np.arange(7) == place, (symbols + 1) % 5, symbols)).logits)
        np.testing.assert_array_equal(after[:place], np.asarray(before.logits)[:place])
        assert (after[place : place + 2] != np.asarray(before.logits)[place : place + 2]).any(1).all()
    logits, cache = [], empty
    for symbol in symbols:
        reading = read(model, symbol[None], cache=cache)
        logits, cache = [*logits, reading.logits], reading.cache
    assert_close(np.concatenate(logits), before.logits, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"attention": COSINE}, {"heads": 0, "terms": {"pull": COSINE}}])
def test_no_graph_changes_anothers_energy(options, rng):
    model = filled(lambda rngs: em.nn.GraphET(3, 2, [GraphBlock(block(**options))], positions=0, rngs=rngs))
    curves = jax.jit(lambda model, graphs: model.descend(graphs)[0].energy)
    first, *others = (
        em.data.Graph.from_edges(rng.normal(size=(size, 3)), *rng.integers(0, size, (2, 8))) for size in (5, 4, 6)
    )
    room = {"nodes": 16, "edges": 80, "slots": 2, "positions": 0}
    one, other = (np.asarray(curves(model, em.data.pack_graphs([first, second], **room))) for second in others)
    np.testing.assert_array_equal(one[0], other[0])
    assert np.isfinite(one).all()
    assert (one[1] != other[1]).all()


def long_descent(form, attention):
    """A training step at 32,768 tokens, and its arguments' shapes."""
    tokens, options = 32_768, {"steps": 2, "self_attention": False, "relative": form != "edges"}
    et = nnx.eval_shape(lambda: ETBlock(128, 4, attention=attention, **options, rngs=nnx.Rngs(0)))
    x, ends = jax.ShapeDtypeStruct((tokens, 128), np.float32), jax.ShapeDtypeStruct((2, 2**21), np.int32)

    def loss(et, x, ends):
        if form == "dense":
            run = et.descend(x, valid=x[:, 0] > 0)
        else:
            run = GraphBlock(et).descend(x, *ends) if form == "edges" else CausalET([et]).descend(x)[0]
        return jnp.sum(run.state**2) + run.energy.sum()

    return jax.jit(jax.grad(loss)).lower(et, x, ends)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "attention"),
    [
        ("dense", "sigmoid"),
        pytest.param("causal", "distance", marks=slow),
        pytest.param("edges", "student", marks=slow),
        pytest.param("dense", KernelAttention(lambda q, k: jnp.abs(q - k).sum()), marks=slow),
    ],
)
def test_training_at_32768_tokens_takes_under_a_gibibyte(form, attention):
    assert long_descent(form, attention).compile().memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.slow
@pytest.mark.parametrize("attention", [COSINE, pytest.param("student", marks=slow)])
def test_a_step_that_is_opened_up_is_the_blocks_own(attention, rng, assert_close):
    et = block(attention=attention, terms={"pull": COSINE}, relative=True, self_attention=False, key_term=False)
    x = rng.normal(size=(1, 5, 4)).astype(np.float32)
    assert_close(*jax.jit(lambda et: (tapped_step(et, x, untapped)[0], et(x[0])))(et), 1e-5)


def test_each_head_of_each_block_has_its_own_parameters_to_train_and_shard():
    part = KernelAttention(lambda q, k, scale, bias: q @ (scale * k) + bias, bias=1, scale=lambda key: jnp.ones(3))
    one, other = nnx.eval_shape(lambda: [ETBlock(6, 2, attention=part, rngs=nnx.Rngs(0)) for _ in range(2)])
    assert {name: (p.shape, p.split_axis) for name, p in one.attention.params.items()} == {
        "bias": ((2,), 0),
        "scale": ((2, 3), 0),
    }
    assert one.attention.params["bias"] is not other.attention.params["bias"]
    with pytest.raises(ValueError, match="belongs to a block of 2 heads, not 3"):
        block(heads=3, attention=one.attention)


def test_the_blocks_dtype_reaches_the_kernels_products():
    et = block(attention="distance", dtype=jnp.bfloat16)
    traced = jax.make_jaxpr(ETBlock.energy)(et, np.ones((5, 4), np.float32))
    products = [eqn for eqn in equations(traced.jaxpr) if eqn.primitive.name == "dot_general"]
    assert {var.aval.dtype.name for eqn in products for var in eqn.invars} == {"bfloat16"}
    assert traced.out_avals[0].dtype == jnp.float32


def test_flops_count_a_kernel_and_a_term():
    def memory(g):
        return em.energies.dense_memory(g, np.ones((9, 4), np.float32))

    for key_term in (True, False):
        expected = block(memories=9, steps=3, key_term=key_term).flops(600)
        assert block(attention=SOFTMAX, terms={"own": memory}, steps=3, key_term=key_term).flops(600) == expected


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: block(attention=jnp.dot), r"pass em.nn.KernelAttention\(score"),
        (lambda: block(attention="gauss"), "attention must be one of"),
        (lambda: block(attention="sigmoid", heads=0, memories=2), "attention needs heads"),
        (lambda: KernelAttention(cosine), r"must take \(q, k\).*sharpness"),
        (lambda: block(attention=COSINE, implementation="pallas").energy(np.ones((3, 4))), "only softmax"),
        (lambda: block(attention=em.nn.ETAttention()).energy(np.ones((3, 4))), "has no method dense"),
        (lambda: GraphBlock(block(heads=0, memories=2), mixing=True), "mixing needs attention"),
        (lambda: GraphBlock(block(heads=0, memories=2)).energy(np.ones((1, 4)), [0], [0], bias=[1]), "bias needs"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        jax.eval_shape(attempt)
