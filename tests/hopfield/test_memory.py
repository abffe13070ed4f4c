from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy.spatial.distance import cdist, pdist
from scipy.special import softmax

import energy_models as em
from energy_models.hopfield import Memory

# Nearly all tests share these sizes, and so their compiled programs.
COUNT, WIDTH, ROOM = 24, 5, 48
ALL = np.arange(COUNT)
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@pytest.fixture
def patterns(rng):
    return np.float32(rng.normal(size=(COUNT, WIDTH)))


def memory_of(patterns, beta=None):
    return Memory(patterns, 100 + np.arange(len(patterns)), beta, capacity=ROOM)


def expected_beta(patterns):
    squares = pdist(np.float64(patterns), "sqeuclidean")
    return 2 * np.log(2**24 * len(patterns)) / squares[squares > 0].min() if squares.any() else 1


def assert_recalls_itself(patterns):
    memory = memory_of(patterns)
    found = memory.recall(patterns)
    distances = cdist(patterns, patterns)
    np.testing.assert_array_equal(found.index, distances.argmin(1))  # of copies, the first
    np.testing.assert_array_equal(found.value, 100 + found.index)
    assert np.abs(found.state - patterns).max() <= 1e-6 * distances[distances > 0].min(initial=1e30)
    assert (found.descent.status == em.Status.CONVERGED).all()
    assert memory.beta == pytest.approx(expected_beta(patterns), rel=1e-4)
    return memory


@pytest.mark.slow
@given(seeds, st.floats(-3, 3), st.sampled_from([0, 1, 1e2, 1e4]), st.booleans())
def test_each_pattern_recalls_itself_at_any_scale_offset_and_lengths(rng, power, offset, unequal):
    lengths = np.geomspace(1, 100 if unequal else 1, COUNT)[:, None]
    shift = offset * rng.choice([-1, 0, 1], WIDTH)
    patterns = np.float32(10**power * (lengths * rng.normal(size=(COUNT, WIDTH)) + shift))
    memory = assert_recalls_itself(patterns)

    noise = rng.uniform(-1, 1, patterns.shape) * pdist(patterns).min() / 10
    found = memory.recall(np.float32(patterns + noise))
    np.testing.assert_array_equal(found.index, ALL)
    np.testing.assert_allclose(found.state, patterns, rtol=1e-6, atol=1e-5 * pdist(patterns).min())
    em.assert_monotone(found.descent)


def test_neighbours_in_the_last_digit_beside_far_outliers_and_copies(patterns):
    patterns[1] = np.nextafter(patterns[0], np.float32(9))
    patterns[2], patterns[3], patterns[4:9] = 1e9, -1e6, patterns[9]
    patterns[10:20] += 2000
    found = assert_recalls_itself(patterns).recall(patterns)
    assert found.members[4].tolist() == [4, 5, 6, 7, 8, 9, -1, -1]
    np.testing.assert_allclose(found.weights[4], [1 / 6] * 6 + [0, 0], rtol=1e-6)


def test_copies_of_one_pattern(patterns):
    memory = assert_recalls_itself(patterns[:1].repeat(COUNT, 0))
    np.testing.assert_allclose(memory.recall(patterns).state, patterns[:1].repeat(COUNT, 0), atol=1e-6)


@pytest.mark.slow
def test_a_store_of_several_blocks(rng):
    patterns = np.float32(rng.normal(size=(2500, 3)) + 2000)
    patterns[2400] = patterns[3]
    memory = Memory(patterns)
    assert memory.beta == pytest.approx(expected_beta(patterns), rel=1e-4)
    np.testing.assert_array_equal(memory.recall(patterns[::50]).index, [*range(0, 2400, 50), 3, 2450])


@pytest.mark.slow
@given(seeds)
def test_any_order_of_adding_and_removing_gives_a_fresh_memory(rng):
    pool = np.float32(rng.normal(size=(COUNT, WIDTH)))
    pool[1] = pool[0] + 1e-3
    added, kept = [], []
    memory = Memory(pool[:0], ALL[:0], capacity=ROOM)
    for _ in range(ROOM // 2):
        if len(kept) > 1 and rng.random() < 0.4:
            memory = memory.remove(kept.pop(rng.integers(len(kept))))
        else:
            pair = rng.integers(COUNT, size=2)
            memory = memory.add(pool[pair], pair)
            kept += [len(added), len(added) + 1]
            added += pair.tolist()
        assert memory.beta == pytest.approx(expected_beta(pool[added][kept]), rel=1e-4)
    assert memory.indices.tolist() == kept

    fresh = Memory(pool[:0], [], capacity=ROOM)
    for index in rng.permutation(kept):
        fresh = fresh.add(pool[added[index]], added[index])
    found, expected = memory.recall(pool), fresh.recall(pool)
    np.testing.assert_array_equal(found.value, expected.value)
    np.testing.assert_allclose(found.state, expected.state, atol=1e-6)
    np.testing.assert_array_equal(pool[added][found.index], pool[found.value])


@pytest.mark.slow
@given(seeds, st.sampled_from([None, 1e-3, 1.0, 1e3]))
def test_a_removed_pattern_is_never_recalled(rng, beta):
    patterns, gone = np.float32(rng.normal(size=(COUNT, WIDTH))), rng.permutation(COUNT)[: rng.integers(1, COUNT)]
    patterns[gone[0]] = 0  # what an unused row holds
    memory = memory_of(patterns, beta).remove(gone)
    found = memory.recall(patterns)
    assert not np.isin(found.members, gone).any()
    assert np.isin(found.index, memory.indices).all()
    assert len(memory) == COUNT - len(gone)


@pytest.mark.slow
def test_recall_is_retrieval_by_distance_and_lists_a_metastable_states_members(patterns):
    found = memory_of(patterns, 1.0).recall(patterns)
    expected = em.retrieve(patterns, patterns, beta=1.0, steps=100, similarity="distance")
    np.testing.assert_allclose(found.state, expected.state, atol=2e-3)
    np.testing.assert_allclose(found.descent.energy[:, :3], expected.energy[:, :3], atol=1e-5)
    weights = softmax(-cdist(found.state, patterns, "sqeuclidean") / 2, axis=1)
    np.testing.assert_array_equal(found.members, np.argsort(-weights)[:, :8])
    np.testing.assert_allclose(found.weights, -np.sort(-weights)[:, :8], atol=1e-5)
    em.assert_monotone(found.descent)


@pytest.mark.slow
def test_a_completion_ignores_what_the_unknown_entries_hold(patterns, rng):
    patterns[:, 3:] = 100 * patterns[:, 3:] + 2000  # no filler is near these
    known = np.stack([np.arange(WIDTH) < 3, np.arange(WIDTH) > 0])[ALL % 2]
    memory = memory_of(patterns).replace(beta=1e3)
    for filler in (0, np.nan, np.inf, 2000):
        found = memory.recall(np.where(known, patterns, np.float32(filler)), known=known)
        np.testing.assert_array_equal(found.index, ALL)
        np.testing.assert_array_equal(found.state, patterns)

    queries = np.float32(patterns + rng.normal(0, 0.01, patterns.shape))
    np.testing.assert_array_equal(memory.recall(queries, known=known).state, np.where(known, queries, patterns))


@pytest.mark.slow
def test_a_completion_starts_from_the_read_of_the_known_entries(patterns):
    known = np.arange(WIDTH) < 2
    found = memory_of(patterns, 2.0).recall(patterns[0], known=known, steps=1, record=em.Record())
    read = softmax(-cdist(patterns[:1, :2], patterns[:, :2], "sqeuclidean")[0]) @ patterns
    np.testing.assert_allclose(found.descent.records[0], np.where(known, patterns[0], read), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint8, jnp.bfloat16])
def test_narrow_patterns_are_compared_in_float32(dtype, rng):
    patterns = (200 + rng.integers(0, 50, (COUNT, WIDTH))).astype(dtype)
    patterns[1] = patterns[0] + np.eye(WIDTH, dtype=dtype)[0]
    memory = memory_of(patterns[:-1]).add(patterns[-1], 7)
    found = memory.recall(patterns)
    assert memory.patterns.dtype == (np.float32 if dtype == np.uint8 else dtype)
    np.testing.assert_array_equal(found.index, ALL)
    np.testing.assert_allclose(found.state, np.float32(patterns), rtol=1e-7)


class Note(NamedTuple):
    text: str
    place: np.ndarray


@pytest.mark.slow
def test_values_are_any_pytree_with_text_also_through_jit():
    values = {"label": [3, 4], "note": Note(["1", "naïve $x$"], np.eye(2))}
    memory = Memory([[1, 0], [3, 1]], values).add([0, 5], {"label": 5, "note": Note("01", [7, 8])})
    found = jax.jit(Memory.recall)(memory, np.array([[0, 4.0], [3, 1], [1, 0], [np.nan, 0]]))
    assert found.index.tolist() == [2, 1, 0, -1]
    assert found.value["label"].tolist() == [5, 4, 3, 0]
    assert found.value["note"].text.tolist() == ["01", "naïve $x$", "1", ""]
    assert found.value["note"].place.tolist() == [[7, 8], [0, 1], [1, 0], [0, 0]]
    assert found.descent.status[3] == em.Status.NON_FINITE


@pytest.mark.slow
def test_a_thousand_single_additions_compile_at_most_twelve_times(rng, compilations):
    patterns = rng.normal(size=(1000, 7))
    with compilations() as compiled:
        memory = Memory(np.zeros((0, 7)))
        for number, pattern in enumerate(patterns):
            memory = memory.add(pattern, f"label {number}")
    assert 0 < len(compiled) <= 12
    assert memory.beta == pytest.approx(expected_beta(np.float32(patterns)), rel=1e-4)
    assert memory.values[:1000].tolist() == [f"label {number}" for number in range(1000)]


@pytest.mark.slow
def test_recall_needs_no_memory_for_patterns_times_queries():
    shapes = [jax.ShapeDtypeStruct((rows, 8), jnp.float32) for rows in (200_000, 1000)]
    program = jax.jit(lambda patterns, queries: Memory(patterns, beta=1.0).recall(queries)).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 200_000 * 1000 * 4 / 10


@jax.jit
def slide(memory, patterns, oldest):
    """Add each pattern in turn, and remove the oldest."""

    def one(memory, inputs):
        pattern, index = inputs
        return memory.add(pattern, 100 + COUNT + index).remove(index), None

    return jax.lax.scan(one, memory, (patterns, oldest))[0]


def test_with_room_reserved_adding_and_removing_work_under_jit(patterns):
    later = 3 * patterns + 1
    memory = slide(Memory(patterns, 100 + ALL).reserve(ROOM), later, ALL)
    assert memory.beta == pytest.approx(expected_beta(later), rel=1e-4)
    found = memory.recall(later)
    np.testing.assert_array_equal([found.index, found.value], [COUNT + ALL, 100 + COUNT + ALL])


def test_mistakes_under_jit_stop_the_program(patterns):
    memory = memory_of(patterns)
    mistakes = [
        ("the memory is full", (memory.add(patterns[0], 0), patterns, ALL)),
        ("not stored", (memory, patterns, ALL // 2)),
        ("not stored", (memory, patterns, ALL - 1)),
        ("not stored", (memory, patterns, ALL + ROOM)),
        ("must be finite", (memory, np.where(ALL[:, None] == 3, np.nan, patterns), ALL)),
    ]
    for message, inputs in mistakes:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            jax.block_until_ready(slide(*inputs))


def test_a_beta_that_was_given_or_trained_is_kept(patterns):
    chosen = memory_of(patterns)
    trained = [
        jax.tree.map_with_path(lambda path, leaf, n=name: leaf * 1.001 if path[0].name == n else leaf, chosen)
        for name in ("beta", "patterns")
    ]
    for memory in (memory_of(patterns, 0.7), chosen.replace(beta=0.7), *trained):
        changed = memory.add(patterns[0] + 1e-3, 0).remove([1, 2]).add(patterns, ALL)
        assert changed.beta == memory.beta
        assert len(changed) == 2 * COUNT - 1


@pytest.mark.slow
def test_gradients_are_those_of_finite_differences(rng, float64):
    known = np.arange(3) < 2

    @jax.jit
    def completed(patterns, beta, query):
        return Memory(patterns, beta=beta, capacity=8).recall(query, known=known, steps=2).state

    patterns = rng.normal(size=(6, 3)) + 50
    patterns[1] = patterns[0] + 0.05
    check_grads(completed, (patterns, 0.8, patterns[0] + 0.01), order=1, modes=["rev"], eps=1e-6)


@pytest.mark.slow
def test_an_optimiser_trains_a_memory_whole(patterns):
    start, optimiser = Memory(patterns[:6], beta=1.0, capacity=8).remove(5), optax.adamw(0.05, weight_decay=0.1)

    @jax.jit
    def update(memory, state):
        loss, gradient = jax.value_and_grad(lambda m: jnp.mean((m.recall(patterns, steps=1).state - patterns) ** 2))(
            memory
        )
        with jax.numpy_dtype_promotion("standard"):  # optax needs it
            changes, state = optimiser.update(gradient, state, memory)
        return optax.apply_updates(memory, changes), state, loss

    memory, state, losses = start, optimiser.init(start), []
    for _ in range(40):
        memory, state, loss = update(memory, state)
        losses.append(loss)
    assert losses[-1] < 0.7 * losses[0]
    assert abs(memory.beta - 1) > 0.05
    assert memory.indices.tolist() == [0, 1, 2, 3, 4]
    assert not memory.patterns[5:].any()


EYE = np.eye(WIDTH, dtype=np.float32)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m.remove(3).remove([2, 3]), "pattern 3 is already removed"),
        (lambda m: m.remove(COUNT), "index 24 is out of range: 24 patterns were added"),
        (lambda m: m.remove(-1), "index -1 is out of range"),
        (lambda m: m.remove(ALL > 3), "indices must be integers, got bool"),
        (lambda m: m.remove(ALL).recall(EYE), "the memory is empty"),
        (lambda m: m.remove(ALL).merge_tree(), "the memory is empty"),
        (lambda m: m.add(EYE), "add needs values too"),
        (lambda m: m.add(EYE[:, :4], range(5)), r"patterns must have shape \(N, D=5\)"),
        (lambda m: m.add(EYE, [1, 2]), r"values must have shape \(5,\), got \(2,\)"),
        (lambda m: m.add(EYE[0], "cat"), "values must be numbers"),
        (lambda m: m.add(EYE[0], 0.5), "values must be int32"),
        (lambda m: m.add(EYE[0], 2**40), "holds 1099511627776, which int32 cannot"),
        (lambda m: m.add(EYE[0] * np.nan, 1), "patterns must be finite"),
        (lambda m: m.add(EYE[0] * 1e30, 1), "patterns must be finite and below"),
        (lambda m: m.recall([[0] * 5, [0, 0, 0, 0, np.nan]]), "query 1 is not finite.*pass known="),
        (lambda m: m.recall(EYE[:, :4]), r"queries must have shape \(B, D=5\)"),
        (lambda m: m.recall(EYE, known=EYE), "known must be boolean"),
        (lambda m: m.recall(EYE, top_k=0), "top_k must be at least 1"),
        (lambda m: m.replace(beta=0), "beta must be finite and positive"),
        (lambda m: m.replace(patterns=EYE), r"patterns must have shape \(capacity=48, D=5\)"),
        (lambda _: Memory(EYE[0]), r"patterns must have shape \(M, D\)"),
        (lambda _: Memory([["a"]]), "patterns must be real numbers"),
        (lambda _: Memory(EYE, ["a", "b"]), "one row for each of the 5 patterns"),
        (lambda _: Memory(EYE, ["a", 1, 2, 3, 4]), "all numbers or all text"),
        (lambda _: Memory(EYE, ["a", None, "b", "c", "d"]), "all numbers or all text"),
        (lambda _: Memory(EYE, capacity=4), "capacity must be at least 5"),
        (lambda _: Memory([[1.7e9], [1.7e9 + 5]]), "rows 0 and 1 of patterns differ, but are equal in float32"),
        (lambda _: Memory(EYE.astype(jnp.bfloat16), beta=1).add(EYE / 3), "would round these patterns"),
        (lambda _: Memory(EYE, beta=1).add(EYE[0], 3), "has no values"),
    ],
)
def test_mistakes(mistake, message, patterns):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        mistake(memory_of(patterns))
