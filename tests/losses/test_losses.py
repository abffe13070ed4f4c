"""Known answers on the quadratic E = ½ xᵀAx − bᵀx, whose minimum is A⁻¹b."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import energy_models as em
from energy_models.losses import ReplayBuffer
from energy_models.losses._starts import add_noise

A = np.array([[2.0, 0.5, 0.0], [0.5, 1.0, 0.2], [0.0, 0.2, 1.5]])
B, TARGET, ZERO = np.array([1.0, -1.0, 0.5]), np.array([0.3, 0.2, -0.4]), np.zeros(3)
MINIMUM = np.linalg.solve(A, B)
IMPLICIT = np.linalg.solve(A, MINIMUM - TARGET)  # the cost's gradient in b
KEY = jax.random.key(0)


def energy(x, b=B):
    return {"square": x @ A @ x / 2, "field": -b @ x}


def cost(x):
    return jnp.sum((x - TARGET) ** 2) / 2


def value_and_gradient(loss, at=B):
    return jax.jit(jax.value_and_grad(lambda value: loss(value)[0]))(at)


def test_the_last_steps_give_the_neumann_series_even_after_a_stop(float64, assert_close):
    value, gradient = value_and_gradient(
        lambda b: em.losses.at_minimum(energy, ZERO, cost, steps=200, differentiated=3, step=0.4, tol=1e-13, args=(b,))
    )
    series = 0.4 * sum(np.linalg.matrix_power(np.eye(3) - 0.4 * A, i) for i in range(3))
    assert_close((value, gradient), (cost(MINIMUM), series @ (MINIMUM - TARGET)))


def test_the_implicit_gradient_is_the_inverse_hessians(float64, assert_close):
    _, gradient = value_and_gradient(
        lambda b: em.losses.at_minimum(energy, ZERO, cost, steps=200, step=0.4, tol=1e-12, implicit=True, args=(b,))
    )
    assert_close(gradient, IMPLICIT, 1e-8)


@pytest.mark.slow
def test_only_the_clamped_part_of_a_start_has_a_gradient(float64, assert_close):
    clamp, x0 = np.array([True, False, False]), np.array([0.7, 5.0, 5.0])

    def exact(x0):
        return cost(jnp.append(x0[:1], jnp.linalg.solve(A[1:, 1:], B[1:] - A[1:, 0] * x0[0]))), None

    options = {"steps": 100, "step": 0.5, "clamp": clamp}
    for loss in (
        lambda x: em.losses.at_minimum(energy, x, cost, differentiated=60, noise=1.0, key=KEY, **options),
        lambda x: em.losses.equilibrium_propagation(energy, x, cost, nudge=1e-4, **options),
    ):
        assert_close(value_and_gradient(loss, x0), value_and_gradient(exact, x0), 1e-7)


@pytest.mark.slow
def test_depths_step_sizes_and_starts_are_drawn_as_stated():
    def draw(key):
        def run(**options):
            return em.losses.at_minimum(lambda x: x @ x / 2, jnp.ones(1), jnp.sum, key=key, **options)

        return (
            run(steps=(1, 3), step=0.5)[0],
            run(steps=0, step=(0.01, 1.0))[1].step_sizes[0],
            run(steps=0, step=0.5, noise=3.0)[0],
        )

    ends, sizes, noisy = map(np.asarray, jax.jit(jax.vmap(draw))(jax.random.split(KEY, 3000)))
    values, counts = np.unique(ends, return_counts=True)
    assert values.tolist() == [1 / 16, 1 / 8, 1 / 4]  # each step halves x, and one more has gradients
    assert counts == pytest.approx([1000] * 3, rel=0.1)
    assert np.quantile(np.log10(sizes), [0, 0.25, 0.5, 1]) == pytest.approx([-2, -1.5, -1, 0], abs=0.06)
    assert (noisy.mean(), noisy.std()) == pytest.approx((0.5, 1.5), abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(("symmetric", "order"), [(True, 2), (False, 1)])
def test_equilibrium_propagation_approaches_the_implicit_gradient_at_its_order(float64, symmetric, order):
    def loss(b, nudge):
        options = {"nudge": nudge, "symmetric": symmetric, "steps": 200, "step": 0.4, "args": (b,)}
        return em.losses.equilibrium_propagation(energy, ZERO, cost, **options)[0]

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))(B, np.array([1e-1, 1e-2, 1e-3]))
    errors = np.linalg.norm(gradients - IMPLICIT, axis=1)
    assert -np.diff(np.log10(errors)) == pytest.approx([order] * 2, abs=0.06)
    assert np.asarray(values) == pytest.approx(float(cost(MINIMUM)))


def test_denoising_is_least_at_the_precision_of_the_blurred_data():
    data, keys = 2 * jax.random.normal(KEY, (20000, 2)), jax.random.split(jax.random.key(1), 20000)

    def loss(precision):
        def one(x, key):
            options = {"sigma": 1.5, "args": (precision,), "clamp": np.array([True, False])}
            return em.losses.denoising_score_matching(lambda x, p: p * x @ x / 2, x, key, **options)

        return jax.vmap(one)(data, keys).mean()

    precisions = np.array([0, 0.8, 1, 1.2]) / (4 + 1.5**2)
    losses = np.asarray(jax.jit(jax.vmap(loss))(precisions))
    assert losses.argmin() == 2
    assert losses[[0, 2]] == pytest.approx([1, 4 / (4 + 1.5**2)], rel=0.03)


def test_contrast_lowers_the_answer_and_raises_a_constant_negative(float64, assert_close):
    gap = sum(energy(TARGET).values()) - sum(energy(B).values())
    value, gradient = value_and_gradient(lambda b: (em.losses.contrastive(energy, TARGET, b, args=(b,)),))
    assert_close((value, gradient), (np.log1p(np.exp(gap)), (B - TARGET) / (1 + np.exp(-gap))))


def test_the_best_start_finds_the_deeper_of_two_wells_and_skips_what_is_not_finite():
    clamp = np.array([False, True])

    def wells(x):
        return jnp.where(x[0] > 3, jnp.nan, jnp.minimum((x[0] - 1) ** 2, (x[0] + 2) ** 2 - 1))

    def best(starts, noise):
        def descent(x):
            return em.descend(wells, x, steps=2, step=0.5, clamp=clamp)

        return em.losses.best_of(descent, np.array([0.5, 7.0]), KEY, starts=starts, noise=noise, clamp=clamp)

    assert best(1, 3.0).state.tolist() == [1, 7]
    near, far = jax.jit(jax.vmap(lambda noise: best(16, noise).state))(np.array([0.01, 3.0]))
    assert (near.tolist(), far.tolist()) == (pytest.approx([1, 7]), pytest.approx([-2, 7]))


def test_a_buffer_replays_whole_rows_of_its_newest_entries():
    def rows(first, count):
        values = np.arange(first, first + count)
        return {"question": values, "state": (np.stack([values, -values], 1).astype(np.float32),)}

    mix, fresh = jax.jit(lambda buffer: buffer.mix(fresh, KEY, share=0.25)), rows(100, 2000)
    buffer = ReplayBuffer.empty({"question": 0, "state": (np.zeros(2, np.float32),)}, 4)
    assert (mix(buffer)["question"] == fresh["question"]).all()
    for first, expected in ((1, {1, 2, 3}), (4, {3, 4, 5, 6})):
        buffer = jax.jit(ReplayBuffer.add)(buffer, rows(first, 3))
        mixed = jax.device_get(mix(buffer))
        replayed = mixed["question"][mixed["question"] < 100]
        assert set(replayed) == expected
        assert len(replayed) == pytest.approx(500, rel=0.15)
        assert (mixed["state"][0][:, 1] == -mixed["question"]).all()


def test_replay_continues_a_descent_and_is_checkpointed_with_the_run(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Replaying(em.Task):
        def build(self, facts, rngs):
            model = nnx.Linear(1, 1, rngs=rngs)
            model.replay = nnx.Variable(ReplayBuffer.empty((jnp.zeros(3), jnp.zeros(3)), 2))
            return model

        def loss(self, model, batch, key):
            buffer = model.replay.get_value()
            b, x = buffer.mix((batch["b"], 0 * batch["b"]), key, share=1.0)
            x = jax.vmap(lambda b, x: em.descend(energy, x, steps=1, step=0.4, args=(b,)).state)(b, x)
            model.replay.set_value(buffer.add((b, x)))
            return model.bias[0] ** 2

    data = {"b": np.tile(B.astype(np.float32), (8, 1)), "number": np.arange(8)}  # or they would all be copies
    for steps in (2, 5):  # the second call resumes
        run = em.fit(Replaying(steps=steps, batch_size=2), data, out=tmp_path)
    expected = MINIMUM - np.linalg.matrix_power(np.eye(3) - 0.4 * A, 5) @ MINIMUM
    np.testing.assert_allclose(run.model.replay.get_value().entries[1], [expected] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: em.losses.at_minimum(energy, ZERO, cost, steps=(1, 3)), "need a key"),
        (lambda: em.losses.at_minimum(energy, ZERO, cost, steps=(3, 1), key=KEY), "lowest, highest"),
        (lambda: em.losses.at_minimum(energy, ZERO, cost, steps=1, differentiated=0), "at least 1"),
        (lambda: em.losses.at_minimum(energy, ZERO, cost, steps=1, differentiated=2, implicit=True), "neither"),
        (lambda: em.losses.equilibrium_propagation(energy, ZERO, cost, steps=1, nudge=0), "positive"),
        (lambda: em.losses.contrastive(lambda x: x, ZERO, ZERO), "one number"),
        (lambda: ReplayBuffer.empty(ZERO, 2).add(np.zeros((3, 3))), "does not fit"),
        (lambda: ReplayBuffer.empty(ZERO, 2).add(ZERO), "rows of shapes"),
        (lambda: ReplayBuffer.empty(ZERO, 2).mix(np.zeros((1, 3)), KEY, share=50), "from 0 to 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("loss", "options"),
    [(em.losses.denoising_score_matching, {"sigma": 0.01}), (em.losses.equilibrium_matching, {"share": 0.9})],
)
def test_data_in_bfloat16_gets_the_noise_of_float32(loss, options):
    x, key = jnp.linspace(1, 2, 65), jax.random.key(0)  # exact in both types

    def of(x):
        return loss(lambda y: 3000 * jnp.sum((y - jnp.linspace(1, 2, 65)) ** 2), x, key, **options)

    assert of(x.astype(jnp.bfloat16)) == of(x)


def test_a_start_in_bfloat16_is_the_rounded_start_of_float32():
    narrow, wide = (add_noise(jnp.zeros(500, kind), jax.random.key(0), 1.0, None) for kind in (jnp.bfloat16, float))
    np.testing.assert_array_equal(narrow, wide.astype(jnp.bfloat16), strict=True)


@pytest.mark.parametrize(("example", "given"), [(0, 0.5), (False, 2), (np.uint8(0), 300), (0.0, 1j)])
def test_a_buffer_refuses_what_it_would_truncate_and_the_cure_works(example, given):
    batch = {"state": jnp.full(2, given)}
    with pytest.raises(TypeError, match=rf"example\['state'\] as \w+, .* as {batch['state'].dtype}\."):
        ReplayBuffer.empty({"state": example}, 2).add(batch)
    assert (ReplayBuffer.empty({"state": batch["state"][0]}, 2).add(batch).entries["state"] == given).all()
