import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import energy_models as em
from energy_models.energies import attention

IMPLEMENTATIONS = ["reference", "dense", "blockwise"]
TOKENS, EYE = jnp.array([[1.0, 0], [1, 1], [0, 1]]), jnp.eye(2)[None]


@pytest.fixture(params=IMPLEMENTATIONS)
def energy(request):
    return functools.partial(attention, implementation=request.param)


def test_the_authors_values(energy, reference, assert_close, float64):
    r = reference("et_block")
    assert_close(energy(r["g0"], r["wq"], r["wk"], r["beta"]), r["e_attention"])
    both = functools.partial(jax.value_and_grad(energy), r["g0"], r["wq"], r["wk"])
    assert_close(both(r["beta"], self_attention=False), (r["e_attention_noself"], r["grad_attention_noself"]))
    assert_close(both(r["beta_heads"], mask=r["mask"]), (r["e_attention_masked"], r["grad_attention_masked"]))


def test_a_score_of_zero_is_not_a_missing_edge(energy):
    assert energy(TOKENS, EYE, EYE, 1) == pytest.approx(-6.275434, abs=1e-6)
    assert energy(TOKENS, EYE, EYE, 1, self_attention=False) == pytest.approx(-4.319671, abs=1e-6)


@pytest.mark.slow
def test_a_query_without_keys_adds_nothing(energy):
    mask = np.array([[0, 1, 0], [1, 0, 0], [0, 0, 0]], bool)
    value, gradient = jax.value_and_grad(energy)(TOKENS, EYE, EYE, 1.0, mask=mask)
    assert value == -2
    assert gradient.tolist() == [[-2, -2], [-2, 0], [0, 0]]

    def loss(*weights):
        return jnp.sum(em.descend(lambda g: energy(g, *weights, mask=mask), TOKENS, steps=3).state ** 2)

    gradients = jax.grad(loss, (0, 1, 2))(EYE, EYE, 1.0)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert np.abs(gradients[0]).max() > 0


def test_a_lone_token_without_self_attention(energy):
    value, gradient = jax.value_and_grad(energy)(TOKENS[:1], EYE, EYE, 1.0, self_attention=False)
    assert (value, gradient.tolist()) == (0, [[0, 0]])


def test_padding_changes_nothing_even_if_it_is_nan(energy, reference, assert_close, float64):
    r = reference("et_block")
    valid = np.array([1, 1, 0, 1, 0, 1, 1], bool)
    both = jax.value_and_grad(lambda g, **options: energy(g, r["wq"], r["wk"], r["beta_heads"], **options))
    value, gradient = both(np.where(valid[:, None], r["g0"], np.nan), valid=valid)
    assert_close((value, gradient[valid]), both(r["g0"][valid]))
    assert not gradient[~valid].any()


def test_a_nan_token_is_not_hidden(energy):
    assert np.isnan(energy(TOKENS.at[0, 0].set(np.nan), EYE, EYE, 1.0, self_attention=False))


def test_huge_scores_do_not_overflow(energy):
    value, gradient = jax.value_and_grad(energy)(TOKENS, EYE, -EYE, 1e30, self_attention=False)
    assert value == pytest.approx(1)
    assert np.isfinite(gradient).all()


def test_per_head_and_per_token(energy, reference, assert_close, float64):
    r = reference("et_block")
    g, wq, wk, beta = r["g0"], r["wq"], r["wk"], r["beta_heads"]
    scores = np.einsum("h,nd,hdy,me,hey->hnm", beta, g, wq, g, wk)
    parts = -np.log(np.exp(scores).sum(-1)) / beta[:, None]
    assert_close(energy(g, wq, wk, beta, per="head"), parts.sum(1))
    assert_close(energy(g, wq, wk, beta, per="token"), parts.sum(0))


def test_separate_keys_split_the_gradient_in_two(energy, reference, assert_close, float64):
    r = reference("et_block")
    g, weights = r["g0"], (r["wq"], r["wk"], r["beta"])
    as_query, as_key = jax.grad(lambda g, keys: energy(g, *weights, key_tokens=keys), (0, 1))(g, g)
    assert_close(as_query + as_key, jax.grad(energy)(g, *weights))
    assert np.abs(as_key).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "masked", "per"), [(1, False, None), (257, False, None), (515, True, None), (300, True, "token")]
)
def test_tuned_forms_equal_the_formula_to_second_order(tokens, masked, per, rng, assert_close, float64):
    inputs = (rng.normal(size=(tokens, 6)), *(0.5 * rng.normal(size=(2, 2, 6, 3))), np.array([0.4, 1.5]))
    direction = jax.tree.map(lambda a: rng.normal(size=a.shape), inputs)
    row_weights = rng.normal(size=tokens if per else ())
    options = {"per": per}
    if masked:
        mask = (rng.random((tokens, tokens)) < 0.3) & (rng.random((tokens, 1)) < 0.9)
        options |= {"mask": mask, "valid": rng.random(tokens) < 0.9, "self_attention": False}

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(implementation):
        def value(inputs):
            return jnp.sum(row_weights * attention(*inputs, implementation=implementation, **options))

        slope = jax.jvp(value, (inputs,), (direction,))
        gradient, forward = jax.jvp(jax.grad(value), (inputs,), (direction,))
        return slope, gradient, forward, jax.vjp(jax.grad(value), inputs)[1](direction)

    expected = derivatives("reference")
    for implementation in ("dense", "blockwise", "pallas")[: 3 if masked and not per else 2]:
        for actual, wanted in zip(jax.tree.leaves(derivatives(implementation)), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-10 * max(np.abs(wanted).max(), 1))


@pytest.mark.slow
def test_hessian_and_finite_differences(energy, assert_close, float64):
    def of_tokens(g, fn=energy):
        return fn(g, EYE, 0.5 * EYE, 0.7, self_attention=False)

    tokens = TOKENS.astype(float)
    formula = functools.partial(attention, implementation="reference")
    assert_close(jax.hessian(of_tokens)(tokens), jax.hessian(of_tokens)(tokens, formula))
    check_grads(jax.jit(of_tokens), (tokens,), order=2)


@pytest.mark.slow
@pytest.mark.parametrize(("implementation", "twice"), [("blockwise", True), ("pallas", False)])
def test_batched_training_and_its_own_derivative(implementation, twice, rng, assert_close, float64):
    x, w, valid = rng.normal(size=(2, 5, 3)), rng.normal(size=(2, 3, 2)), np.arange(5) < np.array([[5], [3]])

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(implementation):
        def end(w, x, valid):
            energy = functools.partial(attention, wq=w, wk=w[::-1], beta=1, valid=valid, implementation=implementation)
            return em.descend(energy, x, steps=2).state

        gradient = jax.grad(lambda w: jnp.sum(jax.vmap(end, (None, 0, 0))(w, x, valid) ** 2))
        return jax.grad(lambda w: jnp.sum(gradient(w) ** 2))(w) if twice else gradient(w)

    assert_close(derivatives(implementation), derivatives("reference"))


@pytest.mark.slow
@pytest.mark.parametrize("per", [None, "token"])
def test_training_on_a_long_sequence_keeps_no_square_array(per):
    tokens = 32768

    def loss(w, x):
        return em.descend(
            lambda g: attention(g, w, w, 0.3, per=per, self_attention=False).sum(), x, steps=2
        ).state.sum()

    compiled = jax.jit(jax.grad(loss)).lower(jnp.ones((2, 8, 4)), jnp.ones((tokens, 8))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * tokens * 4 / 8


def test_bfloat16_sums_in_float32(energy, reference):
    r = reference("et_block")
    value = energy(*(jnp.asarray(r[name], jnp.bfloat16) for name in ("g0", "wq", "wk")), r["beta"])
    assert value.dtype == jnp.float32
    assert value == pytest.approx(r["e_attention"], rel=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"g": TOKENS[None]}, r"g must have shape \(N, D\), got \(1, 3, 2\).*vmap"),
        ({"wq": jnp.ones((1, 3, 2))}, r"wq must have shape \(H, D=2, Y\), got \(1, 3, 2\)"),
        ({"wk": jnp.ones((2, 2, 2))}, r"wk must have shape \(H=1, D=2, Y=2\), got \(2, 2, 2\)"),
        ({"beta": jnp.ones(2)}, r"beta must be one number or have shape \(H=1,\), got \(2,\)"),
        ({"beta": 0}, "beta must be finite and positive, got 0"),
        ({"mask": np.ones((3, 2), bool)}, r"mask must have shape \(N=3, N=3\), got \(3, 2\)"),
        ({"mask": np.zeros((3, 3))}, "mask must be boolean"),
        ({"valid": np.ones(2, bool)}, r"valid must have shape \(N=3\), got \(2,\)"),
        ({"implementation": "flash"}, "implementation must be one of .* got 'flash'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attention(**{"g": TOKENS, "wq": EYE, "wk": EYE, "beta": 1.0, **options})
