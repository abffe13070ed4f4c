import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import energy_models as em

target = jnp.zeros(2)


def global_energy(g):
    return jnp.sum((g - target) ** 2) / 2


def minimum(energy, **options):
    return em.descend(energy, jnp.zeros(2), steps=1, step=1.0, **options).state.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("batch", [lambda fn: fn, jax.vmap])
@pytest.mark.parametrize("rule", [float, em.Backtracking])
@pytest.mark.parametrize("tol", [None, 1e-3])
def test_new_values_of_the_same_shapes_do_not_compile(rule, tol, batch, compilations, rng):
    def call():
        wq, wk, memories = (jnp.asarray(rng.normal(size=s), jnp.float32) for s in [(2, 6, 3), (2, 6, 3), (9, 6)])
        x0 = rng.normal(size=(5, 6) if batch is not jax.vmap else (2, 5, 6))

        def energy(g, beta):
            return em.energies.attention(g, wq, wk, beta) + em.energies.dense_memory(g, memories)

        options = {"step": rule(rng.uniform()), "activation": em.LayerNorm(1 + rng.uniform()), "args": (rng.uniform(),)}
        return batch(lambda x: em.descend(energy, x, steps=7, tol=tol and tol * rng.uniform(), **options))(x0)

    with compilations() as first:
        before = call()
    with compilations() as second:
        after = call()
    assert first
    assert not second
    assert not np.allclose(before.energy, after.energy)


@pytest.mark.parametrize(
    "options", [{}, {"step": em.Accelerated()}, {"tol": 1e-3, "implicit": True}], ids=["fixed", "search", "implicit"]
)
def test_the_energy_is_traced_once_even_for_training(options):
    chex.clear_trace_counter()
    energy = chex.assert_max_traces(lambda g, w: jnp.sum((g - w) ** 2), n=1)
    loss = jax.value_and_grad(lambda w: em.descend(energy, jnp.zeros(2), steps=3, args=(w,), **options).state.sum())
    chex.assert_trees_all_equal_shapes(jax.eval_shape(loss, jnp.ones(2)), (jnp.ones(()), jnp.ones(2)))


class TestWithAndWithoutJit(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_descent_and_its_gradient(self):
        def loss(w):
            run = em.descend(lambda g: jnp.sum((g - w) ** 2) / 2, jnp.zeros(2), steps=2, step=0.5)
            return run.state.sum(), (run.energy, em.check_monotone(run).ok)

        result = self.variant(jax.grad(loss, has_aux=True))(jnp.ones(2))
        chex.assert_trees_all_close(result, (jnp.full(2, 0.75), (jnp.array([1, 0.25, 0.0625]), True)))


def test_a_rebound_global_changes_the_result(monkeypatch):
    assert minimum(global_energy) == [0, 0]
    for value in (jnp.array([1.0, 2.0]), np.array([3.0, 4.0]), 5.0, 6.0):
        monkeypatch.setitem(globals(), "target", value)
        assert minimum(global_energy) == np.broadcast_to(value, 2).tolist()


def test_an_array_changed_in_place_changes_the_result():
    centre = np.zeros(2, np.float32)
    for value in (1, 2):
        centre[:] = value
        assert minimum(lambda g: jnp.sum((g - centre) ** 2) / 2) == [value, value]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_weights_inside_a_nested_jit_are_not_stale(convert):
    for value in (1.0, 2.0):
        centre = convert([value, value])
        assert minimum(jax.jit(lambda g, c=centre: jnp.sum((g - c) ** 2) / 2)) == [value, value]


@pytest.mark.slow
def test_weights_inside_a_custom_derivative_are_not_stale():
    def energy_with(scale):
        cube = jax.custom_jvp(lambda g: scale * g**3)
        cube.defjvp(lambda g, dg: (cube(*g), 3 * scale * g[0] ** 2 * dg[0]))
        return lambda g: cube(g).sum()

    for value in (1.0, 2.0):
        energy = energy_with(jnp.full(2, value))
        assert em.descend(energy, jnp.ones(2), steps=1, step=1.0).state.tolist() == [1 - 3 * value] * 2
        slope = jax.grad(lambda x, e=energy: em.descend(e, x, steps=1).energy[0])(jnp.ones(2))
        assert slope.tolist() == [3 * value] * 2


def test_a_changed_step_rule_changes_the_result():
    class Rule:
        promises_descent, size = True, 1.0

        def init(self, problem, x):
            return None

        def step(self, problem, point, carry, t, key):
            return em.Step(problem.move(point, self.size), self.size)

    rule = Rule()
    for rule.size in (1.0, 2.0):
        assert em.descend(jnp.sum, jnp.zeros(1), steps=1, step=rule).state == -rule.size


def test_a_descent_runs_at_the_matmul_precision_in_force():
    def program():
        return jax.jit(lambda x: em.descend(lambda g: jnp.sum(g @ g), x, steps=2)).lower(jnp.eye(2)).as_text()

    assert "HIGHEST" not in program()
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in program()
    assert "HIGHEST" not in program()


@pytest.mark.slow
def test_training_stores_states_and_not_the_insides_of_steps():
    def bytes_used(steps, recompute):
        def loss(memories, x):
            options = {"steps": steps, "args": (memories,), "recompute": recompute}
            return em.descend(em.energies.dense_memory, x, **options).state.sum()

        compiled = jax.jit(jax.grad(loss)).lower(jnp.ones((512, 16)), jnp.ones((64, 16))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    state = 64 * 16 * 4
    assert bytes_used(110, True) - bytes_used(10, True) <= 101 * state
    assert bytes_used(110, False) > 10 * bytes_used(110, True)


def training_on_long_attention(steps):
    def loss(w, x):
        return em.descend(lambda g: em.energies.attention(g, w, w, 1.0), x, steps=steps, step=0.1).state.sum()

    return jax.jit(jax.grad(loss)).lower(jnp.ones((2, 16, 8)), jnp.ones((600, 16))).compile()


def test_long_attention_stores_no_more_than_the_states_either():
    few, many = (training_on_long_attention(steps).memory_analysis().temp_size_in_bytes for steps in (20, 120))
    assert many - few <= 101 * 600 * 16 * 4


def test_a_short_descent_does_not_recompute_long_attention():
    short, long = (training_on_long_attention(steps).as_text().count(" exponential(") for steps in (16, 17))
    assert 0 < short < long


def test_a_custom_derivative_of_the_weights_is_not_stale():
    for factor in (1.0, -1.0, 5.0):
        scaled = jax.custom_vjp(lambda w: w)
        scaled.defvjp(lambda w: (w, None), lambda _, cotangent, factor=factor: (factor * cotangent,))

        def final(w, scaled=scaled):
            return em.descend(lambda g: (g - scaled(w)) ** 2 / 2, 0.0, steps=1, step=0.5).state

        assert jax.grad(final)(1.0) == jax.jit(jax.grad(final))(1.0) == 0.5 * factor


@pytest.mark.parametrize(
    "rule", [lambda size: size, em.Guarded, em.Accelerated, em.LBFGS, optax.sgd], ids=lambda rule: rule.__name__
)
def test_a_number_in_a_closure_changes_the_result_and_compiles_nothing(rule, compilations):
    def end(centre, size):
        def energy(g):
            return jnp.sum(jnp.where(g > -centre, 1.0, centre) * (g - centre) ** 2) / 2

        return em.descend(energy, np.zeros(2, np.float32), steps=3, step=rule(size), tol=1e-9).state

    end(3.0, 0.25)
    with compilations() as seen:
        first, second = end(1.0, 0.5), end(2.0, 0.5)
    assert not seen
    assert 0.8 < first[0] <= 1.001
    np.testing.assert_allclose(second, 2 * first, rtol=1e-5)


def test_a_repeated_plain_gradient_compiles_nothing(compilations):
    def gradient(scale):
        return jax.grad(lambda w: em.descend(lambda g: scale * jax.nn.relu(w - g) ** 2, 0.0, steps=1).state)(1.0)

    gradient(1.0)
    with compilations() as seen:
        found = gradient(2.0)
    assert not seen
    assert found == pytest.approx(0.4)


@pytest.mark.parametrize("function", [jnp.square, jax.nn.relu])
def test_a_number_in_a_custom_derivative_is_not_stale(function):
    for factor in (1.0, 0.5):
        custom = jax.custom_jvp(function)
        custom.defjvps(lambda change, *_, factor=factor: factor * change)
        assert em.descend(custom, 1.0, steps=1, step=0.25).state == 1 - factor / 4


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4,), (1024,), (32, 32), (2, 512), (512, 2)], ids=str)
def test_a_small_descent_is_one_kernel_and_gives_what_separate_kernels_do(shape, monkeypatch, rng):
    def program(x, product=False):
        def energy(g):
            return jnp.sum(jnp.cosh(g - 1).sum(0) ** 2) + jnp.max(g, -1).sum() + (jnp.vdot(g, g) if product else 0)

        return jax.jit(lambda x: em.descend(energy, x, steps=4, step=1e-4)).lower(x)

    x = rng.normal(size=shape).astype(np.float32)
    small, large, with_product = program(x), program(np.tile(x, 1025)), program(x, product=True)
    assert ["xla_cpu_small_call" in one.as_text() for one in (small, large, with_product)] == [True, False, False]
    monkeypatch.setenv("ENERGY_MODELS_ONE_KERNEL", "0")
    with jax.default_matmul_precision("highest"):  # so that no cached trace serves
        separate = program(x)
    assert "xla_cpu_small_call" not in separate.as_text()
    chex.assert_trees_all_close(small.compile()(x), separate.compile()(x), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_state_of_many_arrays_gives_what_one_array_does():
    def descend(x, clamp, ravel):
        options = {"steps": 5, "step": em.Accelerated(0.1), "clamp": clamp, "record": em.Record(ravel)}
        return em.descend(lambda g: jnp.sum(jnp.cosh(ravel(g) - jnp.arange(6.0))), x, **options)

    parts = {"a": jnp.ones((2, 2)), "b": 1.0, "c": jnp.ones(1)}
    many = descend(parts, {"a": np.array([True, False]), "b": False, "c": True}, lambda g: ravel_pytree(g)[0])
    one = descend(jnp.ones(6), np.array([1, 0, 1, 0, 0, 1], bool), lambda g: g)
    chex.assert_trees_all_equal_shapes(many.state, many.activation, jax.tree.map(jnp.asarray, parts))
    chex.assert_trees_all_close((ravel_pytree(many.state)[0], many.records), (one.state, one.records), rtol=1e-5)
