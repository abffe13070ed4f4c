import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import energy_models as em

CURVATURE = np.array([1.0, 4.0], np.float32)


def bowl(g):
    return 0.5 * jnp.sum(CURVATURE * g**2)


def et_energy(r):
    return lambda g: {
        "attention": em.energies.attention(g, r["wq"], r["wk"], r["beta"]),
        "memory": em.energies.dense_memory(g, r["xi"]),
    }


def test_the_authors_block(reference, assert_close, float64):
    r = reference("et_block")
    norm, energy = em.LayerNorm(r["gamma"], r["delta"], r["eps"]), et_energy(r)
    assert_close(norm(r["x0"]), r["g0"])
    assert_close(norm.lagrangian(r["x0"]), r["lagrangian"])
    assert_close(jax.grad(lambda g: sum(energy(g).values()))(r["g0"]), r["grad_g"])

    run = em.descend(energy, r["x0"], steps=r["steps"], step=r["alpha"], activation=norm)
    assert_close(run.state, r["x_final"])
    assert_close(run.activation, norm(r["x_final"]))
    assert_close(run.energy, r["energies"])
    assert_close(run.terms["attention"][0], r["e_attention"])
    assert_close(run.terms["memory"][0], r["e_hopfield"])
    assert_close(run.terms["attention"] + run.terms["memory"], run.energy)


def test_plain_gradient_descent_in_closed_form(assert_close):
    run = em.descend(bowl, jnp.ones(2), steps=5, step=0.1)
    path = (1 - 0.1 * CURVATURE) ** np.arange(6)[:, None]
    assert_close(run.state, path[-1], 1e-6)
    assert_close(run.energy, 0.5 * path**2 @ CURVATURE, 1e-6)
    assert_close(run.step_sizes, np.full(5, 0.1), 1e-6)
    assert list(run.terms) == ["energy"]
    assert (run.steps_taken, run.status, run.promised) == (5, em.Status.STEP_LIMIT, True)


@pytest.mark.parametrize("step", [0.1, em.Backtracking()])
def test_no_steps(step):
    run = em.descend(bowl, jnp.ones(2), steps=0, step=step)
    assert run.energy.tolist() == [2.5]
    assert run.step_sizes.shape == (0,)
    assert em.check_monotone(run).ok


def test_any_pytree_with_args_and_an_activation_for_each_part(assert_close):
    def energy(g, target):
        return jnp.sum((g["a"] - target) ** 2) + g["b"][0] ** 2 + jnp.sum(g["b"][1])

    tanh = em.Lagrangian(lambda x: jnp.logaddexp(x, -x))
    x0 = {"a": np.zeros(3), "b": (2.0, jnp.ones((2, 2)))}
    run = em.descend(energy, x0, steps=1, step=0.25, args=(1.0,), activation={"a": tanh, "b": None})
    assert_close(run.state, {"a": np.full(3, 0.5), "b": (1.0, np.full((2, 2), 0.75))}, 1e-6)
    assert_close(run.activation["a"], np.tanh(np.full(3, 0.5)), 1e-6)


def test_decay_is_the_continuous_hopfield_network(rng, assert_close, float64):
    w = rng.normal(size=(5, 5))
    w, x = w + w.T, rng.normal(size=5)
    tanh = em.Lagrangian(lambda x: jnp.log(jnp.cosh(x)))
    run = em.descend(lambda g: -0.5 * g @ w @ g, x, steps=20, step=0.1, activation=tanh, decay=True)
    for _ in range(20):
        x = x + 0.1 * (w @ np.tanh(x) - x)
    assert_close(run.state, x)
    assert_close(run.terms["legendre"][-1], x @ np.tanh(x) - np.log(np.cosh(x)).sum())
    em.assert_monotone(run)


@pytest.mark.parametrize("step", [0.5, em.Backtracking(0.5)])
def test_a_saturated_unit_is_not_taken_for_converged(step):
    relu = em.Lagrangian(lambda x: jax.nn.relu(x) ** 2 / 2)
    run = em.descend(lambda g: -g.sum(), jnp.array([-50.0]), steps=99, step=step, activation=relu, decay=True, tol=1e-3)
    assert run.status == em.Status.CONVERGED
    np.testing.assert_allclose(run.state, 1, atol=1e-3)


def test_tol_stops_and_the_curves_hold():
    run = em.descend(bowl, jnp.ones(2), steps=500, tol=1e-2)
    stop = int(np.ceil(np.log(1e-2) / np.log(0.9)))
    assert (run.steps_taken, run.status) == (stop, em.Status.CONVERGED)
    assert (run.energy[stop:] == run.energy[-1]).all()
    assert run.energy[stop - 1] > run.energy[stop]
    assert (run.step_sizes[stop:] == 0).all()
    np.testing.assert_allclose(run.state, em.descend(bowl, jnp.ones(2), steps=stop).state, rtol=1e-6)
    assert em.descend(bowl, jnp.ones(2), steps=stop, tol=1e-2).status == em.Status.CONVERGED


def test_a_stopped_batch_evaluates_nothing_more():
    calls = []

    def counted(g):
        jax.debug.callback(lambda: calls.append(1))
        return bowl(g)

    descend = jax.vmap(jax.vmap(lambda x: em.descend(counted, x, steps=2000, tol=1e-2)))
    runs = jax.block_until_ready(descend(jnp.arange(8.0).reshape(2, 2, 2)))
    jax.effects_barrier()
    assert runs.steps_taken.max() < len(calls) <= runs.steps_taken.max() + 2


@pytest.mark.slow
def test_growth_of_x_under_layer_norm_is_not_taken_for_convergence(reference):
    r = reference("et_block")
    norm = em.LayerNorm(r["gamma"], r["delta"])
    assert em.descend(et_energy(r), 1e6 * r["x0"], steps=5, activation=norm, tol=1e-2).steps_taken == 5
    run = em.descend(et_energy(r), r["x0"], steps=3000, step=em.Backtracking(), activation=norm, tol=1e-1)
    longest = em.descend(et_energy(r), r["x0"], steps=3000, step=em.Backtracking(), activation=norm)
    assert run.steps_taken < longest.steps_taken
    np.testing.assert_allclose(run.energy[-1], longest.energy[-1], rtol=1e-2)


@pytest.mark.parametrize("step", [0.05, em.Backtracking(1.0)])
def test_an_example_does_not_depend_on_its_batch(step):
    def descend(x):
        return em.descend(lambda g: jnp.sum((g**2 - 1) ** 2), x, steps=60, step=step, tol=1e-2)

    starts = jnp.array([[1.0, 1.0], [0.01, 1.5], [jnp.nan, 0.0], [0.9, -0.8]])
    together = jax.vmap(descend)(starts)
    assert len(set(together.steps_taken.tolist())) == 3
    assert together.status[2] == em.Status.NON_FINITE
    for index, start in enumerate(starts):
        jax.tree.map(lambda a, b, i=index: np.testing.assert_allclose(a[i], b, atol=1e-6), together, descend(start))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"recompute": False}, {"tol": 1e-1}])
def test_derivatives_in_weights_start_and_step(options, float64):
    def final(weights, x0, step):
        def energy(g):
            return jnp.sum(jnp.cosh(weights * g))

        return jax.vmap(lambda x: em.descend(energy, x, steps=30, step=step, **options).state)(x0)

    check_grads(jax.jit(final), (jnp.array([1.0, 0.7]), jnp.array([[0.5, 1.0], [0.2, 0.1]]), 0.3), order=2, eps=1e-6)


def test_steps_and_betas_sweep_under_vmap(assert_close):
    def final(step, beta):
        return em.descend(lambda g: beta * bowl(g), jnp.ones(2), steps=3, step=step).state

    steps, betas = np.array([0.1, 0.2], np.float32), np.array([1.0, 0.5], np.float32)
    assert_close(jax.jit(jax.vmap(final))(steps, betas), (1 - (steps * betas)[:, None] * CURVATURE) ** 3, 1e-6)


@pytest.mark.parametrize("step", [0.1, em.Backtracking()])
def test_clamp_fixes_entries_given_as_a_prefix(step):
    x0 = {"free": jnp.ones(2), "part": jnp.ones(2), "fixed": [jnp.ones(2), jnp.ones(2)]}
    clamp = {"free": False, "part": np.array([True, False]), "fixed": True}
    run = em.descend(lambda g: sum(map(bowl, jax.tree.leaves(g))), x0, steps=999, step=step, clamp=clamp, tol=1e-2)
    np.testing.assert_allclose(jax.tree.leaves(run.state), [[1, 1], [1, 1], [0, 0], [1, 0]], atol=1e-2)
    assert (run.status, run.promised) == (em.Status.CONVERGED, True)


def test_clamping_part_of_a_normalised_token_voids_the_promise(reference):
    r = reference("et_block")

    @jax.jit
    def promised(clamp):
        return em.descend(et_energy(r), r["x0"], steps=1, activation=em.LayerNorm(), clamp=clamp).promised

    assert promised(np.arange(7)[:, None] < 3)
    assert not promised(np.arange(12) < 3)


def test_record_and_edit():
    record = em.Record(lambda x: {"first": x[0]}, every=3)
    run = em.descend(bowl, jnp.ones(2), steps=7, record=record)
    np.testing.assert_allclose(run.records["first"], 0.9 ** np.array([0, 3, 6]), rtol=1e-6)

    def kick(x, t):
        return jnp.where(t == 2, 5.0, x)

    for step in (0.1, em.Backtracking(0.01)):
        run = em.descend(bowl, jnp.ones(2), steps=4, step=step, record=em.Record(), edit=kick)
        assert run.records[2].tolist() == [5, 5]
        assert em.check_monotone(run).first_rise == 1
        with pytest.raises(em.EnergyRose, match="not promised"):
            em.assert_monotone(run)


def test_a_rule_of_ones_own_with_a_carry_keys_and_a_stop():
    class Walk:
        promises_descent = False

        def init(self, problem, x):
            return jnp.zeros((), int)

        def step(self, problem, point, count, t, key):
            status = jnp.where(count == 3, em.Status.CONVERGED, em.Status.STEP_LIMIT)
            return em.Step(point.x + jax.random.uniform(key), size=1.0, carry=count + 1, status=status)

    key, clamp = jax.random.key(0), np.array([False, True])
    run = em.descend(bowl, jnp.zeros(2), steps=9, step=Walk(), key=key, clamp=clamp)
    walked = sum(jax.random.uniform(jax.random.fold_in(key, t)) for t in range(3))
    np.testing.assert_allclose(run.state, [walked, 0], rtol=1e-6)
    assert (run.steps_taken, run.status, run.promised) == (3, em.Status.CONVERGED, False)


@pytest.mark.slow
@pytest.mark.parametrize("step", [0.1, em.Backtracking(1.0)])
def test_packed_groups_equal_separate_descents(step, reference, assert_close, float64):
    r = reference("et_block")
    ids = np.array([0, 0, 0, 2, 2, 2, 2])
    options = {"steps": 900, "step": step, "activation": em.LayerNorm(), "tol": 0.7}

    def packed(g):
        return {
            "attention": em.energies.attention(g, r["wq"], r["wk"], 0.5, mask=ids[:, None] == ids, per="token"),
            "memory": em.energies.dense_memory(g, r["xi"], per="token"),
        }

    run = em.descend(packed, r["x0"], groups=em.Groups(ids, 3), **options)
    assert em.check_monotone(run).ok.tolist() == [True] * 3
    assert run.steps_taken[0] != run.steps_taken[2]
    for group in (0, 2):
        alone = em.descend(et_energy({**r, "beta": 0.5}), r["x0"][ids == group], **options)
        assert_close(run.state[ids == group], alone.state)
        assert_close((run.energy[group], run.step_sizes[group]), (alone.energy, alone.step_sizes))


def test_one_groups_rise_does_not_hide_in_the_sum():
    stiffness, groups = jnp.array([1.0, 25.0]), em.Groups(np.arange(2), 2)
    run = em.descend(lambda g: stiffness * g**2 / 2, jnp.array([100.0, 0.1]), steps=3, step=0.1, groups=groups)
    assert em.check_monotone(run.energy.sum(0)).ok
    assert em.check_monotone(run).ok.tolist() == [True, False]


def test_a_half_precision_state_keeps_its_type_and_sums_in_float32():
    run = em.descend(lambda g: jnp.sum(g * g), jnp.ones(4, jnp.bfloat16), steps=3, step=em.Backtracking(0.1))
    assert (run.state.dtype, run.energy.dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"energy": lambda g: g}, ValueError, r"real scalar.*has shape \(2,\)"),
        ({"energy": lambda g: {"a": g.sum(), "b": g}}, ValueError, r"term 'b' has shape \(2,\)"),
        ({"energy": lambda g: (g.sum(), g.sum())}, TypeError, "real scalar.*is a tuple"),
        ({"energy": lambda g: None}, TypeError, "real scalar.*is a NoneType"),
        ({"energy": lambda g: (g > 0).sum()}, TypeError, "real scalar.*has type int32"),
        ({"energy": lambda g: {}}, ValueError, "empty dict"),
        ({"energy": 3.0}, TypeError, "must be a function.*got float"),
        ({"x0": jnp.ones(2, int)}, TypeError, "x0 must be a floating-point array, got int32"),
        ({"x0": {"a": np.ones(2, bool)}}, TypeError, r"x0\['a'\] must be a floating-point array, got bool"),
        ({"x0": {}}, ValueError, "at least one array"),
        ({"step": -0.1}, ValueError, "step must be finite and zero or positive, got -0.1"),
        ({"step": np.nan}, ValueError, "step must be finite"),
        ({"step": np.ones(3)}, ValueError, r"step must be one number, got shape \(3,\)"),
        ({"step": em.Backtracking}, TypeError, "step must be a number, an optax optimiser, or a step rule"),
        ({"steps": -1}, ValueError, "steps must be at least 0, got -1"),
        ({"steps": 2.5}, TypeError, "steps must be an integer, got 2.5"),
        ({"tol": -1.0}, ValueError, "tol must be .* got -1.0"),
        ({"args": np.ones(2)}, TypeError, "args must be a tuple"),
        ({"clamp": np.ones(3, bool)}, ValueError, r"shape \(2,\), got \(3,\)"),
        ({"clamp": np.ones(2)}, TypeError, "clamp must be boolean, got float32"),
        ({"clamp": {"a": True}}, ValueError, "prefix of the state"),
        ({"activation": "tanh"}, TypeError, "activation must be"),
        ({"activation": em.LayerNorm}, TypeError, "activation must be"),
        ({"activation": jnp.sum}, ValueError, r"state's shapes, \(2,\), got \(\)"),
        ({"activation": em.LayerNorm(delta=np.zeros(3))}, ValueError, r"got x \(2,\) and delta \(3,\)"),
        ({"activation": jnp.tanh, "decay": True}, TypeError, "needs the activation's Lagrangian"),
        ({"energy": lambda g: {"legendre": g.sum()}, "decay": True}, ValueError, "'legendre' is taken"),
        ({"groups": em.Groups(np.arange(2), 2)}, ValueError, "leading axis of 2 rows"),
        ({"edit": lambda x, t: x[:1]}, ValueError, r"edit must return .* got \(1,\)"),
    ],
)
def test_mistakes_say_what_was_expected_and_what_came(options, error, message):
    with pytest.raises(error, match=message):
        em.descend(**{"energy": bowl, "x0": jnp.ones(2), "steps": 3, **options})


@pytest.mark.parametrize("gamma", [-1.0, 0, np.nan, np.ones(4), jnp.array(-2.0), "1"])
def test_layer_norm_refuses_a_gain_that_is_not_one_positive_number(gamma):
    with pytest.raises(ValueError, match="gamma must be"):
        em.LayerNorm(gamma)


def test_layer_norm_is_a_pytree():
    x = jnp.array([1.0, 3.0])
    gradient = jax.jit(jax.grad(lambda norm: norm(x)[0]))(em.LayerNorm(2.0, jnp.zeros(2)))
    np.testing.assert_allclose(gradient.gamma, -1, rtol=1e-4)


@pytest.mark.parametrize("options", [{"step": 1.0, "tol": 1e-4}, {"step": em.Backtracking()}])
def test_an_edit_reaches_a_state_that_is_already_at_rest(options):
    run = em.descend(lambda g: g**2 / 2, 1.0, steps=9, edit=lambda x, t: x + jnp.where(t == 6, 4.0, 0), **options)
    assert run.energy[5:7].tolist() == [0, 8]
    assert run.energy[-1] < 1


def test_a_clamp_is_judged_away_from_a_start_that_hides_the_coupling():
    sphere = em.hopfield.lagrangians.sphere()
    assert not em.descend(bowl, jnp.array([1.0, 0]), steps=1, activation=sphere, clamp=np.array([True, False])).promised


def test_a_full_step_with_decay_sets_x_to_its_input_however_large_x_was():
    run = em.descend(lambda g: -1.1 * g.sum(), jnp.array([1e4, 1e12]), steps=1, step=1.0, decay=True)
    np.testing.assert_allclose(run.state, 1.1, rtol=1e-6)


def test_a_rule_may_carry_a_key():
    class Noisy:
        promises_descent = False

        def init(self, problem, x):
            return jax.random.key(0)

        def step(self, problem, point, carried, t, key):
            carried, fresh = jax.random.split(carried)
            return em.Step(point.x + jax.random.uniform(fresh), 1.0, carried)

    assert 1 < em.descend(lambda g: g**2, 1.0, steps=3, step=Noisy(), tol=1e-9).state < 4
