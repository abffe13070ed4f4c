import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import energy_models as em
from energy_models.data.in_memory import as_dataset
from energy_models.problems.reasoning_study import right_within
from energy_models.training.audit import audited_split


def sums(count, length, seed=0):
    """Bits, and their prefix sums modulo 2 after a first 0."""
    bits = np.random.default_rng(seed).integers(2, size=(count, length))
    return {"question": bits, "answer": np.pad(bits.cumsum(1) % 2, ((0, 0), (1, 0)))}


class Chain(em.nn.Reasoner):
    def __init__(self, table):
        self.table = nnx.Param(table)

    def energy(self, state, bits):
        return jnp.einsum("na,nab,nb", state[:-1], self.table[...][bits], state[1:])

    def given(self, bits):
        return jnp.full(len(bits) + 1, -1).at[0].set(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sums(em.tasks.Reasoning):
    def build_model(self, facts, rngs):
        return Chain(0.01 * jax.random.normal(rngs.params(), (2, 2, 2)))

    def difficulty(self, question):
        return question.sum()

    def baseline_answers(self, questions):
        return {"zeros": np.zeros((len(questions), questions.shape[1] + 1), int)}


class Scale(em.nn.Reasoner):
    def __init__(self):
        self.factor = nnx.Param(jnp.zeros(()))

    def energy(self, state, question):
        return jnp.sum((state - self.factor[...] * question) ** 2) / 2


class Scaling(em.tasks.Reasoning):
    def build_model(self, facts, rngs):
        return Scale()


def described(task, data):
    data = as_dataset(data)
    return task.describe(data, audited_split(task, data)[0])


@pytest.mark.slow
def test_a_task_of_ones_own_is_trained_and_studied_in_each_split(tmp_path):
    task = Sums(steps=200, descent_steps=64, training_depth=4, study_searches=("restarts",), study_evaluations=256)
    run = em.fit(task, {"train": sums(200, 8), "long": sums(60, 16, seed=1)}, out=tmp_path)
    results, study = run.results, run.results["study"]
    assert study["searches"]["test"]["score"]["restarts"][-1] > 0.5  # most single descents end in a local minimum
    assert results["test"]["solved"] > results["baselines"]["zeros"]["solved"]
    assert results["further_tests"]["long"]["baselines"] == {"zeros": {"solved": 0}}
    assert results["descent"]["rose"] == 0
    long = study["further_convergence"]["long"]
    assert long["score"][2] == 0 < long["score"][-1] == results["further_tests"]["long"]["test"]["solved"]
    assert long["wrong_from_energy"] == 0 < long["wrong_from_search"]
    for curves in study["searches"].values():  # so a search must help
        assert curves["score"]["restarts"][-1] > curves["score"]["descent"][-1]
    drawn = {path.stem for path in (tmp_path / "figures").iterdir()}
    assert drawn == {"by_steps", "by_difficulty", "by_split", "by_evaluations", "wrong_answers", "training"}


@pytest.mark.slow
def test_only_the_energy_chooses_and_stops_and_the_order_does_not_matter(monkeypatch):
    class Known(Chain):
        values = 2

        def target(self, bits):
            return 1e-6

    class Refusing(Sums):
        def is_right(self, question, answer, truth):
            return False

    monkeypatch.setattr("energy_models.nn.reasoner._SOLVED_AT_ONCE", 4)
    monkeypatch.setattr("energy_models.nn.reasoner._CPU_SLOTS", (2, 2))
    model, data = Known(jnp.stack([1 - jnp.eye(2), jnp.eye(2)])), sums(7, 6)
    found, backwards = (model.solve(data["question"][::way], evaluations=200) for way in (1, -1))
    np.testing.assert_array_equal(found.answer, data["answer"])
    np.testing.assert_array_equal(found.evaluations, backwards.evaluations[::-1])
    assert found.reached.all()
    assert found.evaluations.max() < 200
    source = as_dataset(data).splits["train"]
    assert right_within(Sums(), model, source, "basin-hopping", (1, 200)).mean(0).tolist() == [0, 1]
    assert not right_within(Refusing(), model, source, "basin-hopping", (1, 200)).any()


def test_real_answers_are_trained_by_their_squared_error():
    class Close(Scaling):
        def is_right(self, question, answer, truth):
            return np.allclose(answer, truth, atol=0.01)

    data = {"question": np.arange(60.0, dtype=np.float32).reshape(30, 2) / 30}
    task, data = Close(), data | {"answer": 2 * data["question"]}
    model = task.build(described(task, data), nnx.Rngs(0))
    loss, gradient = jax.jit(jax.value_and_grad(task.loss))(model, data, jax.random.key(0))
    squares = np.mean(data["question"] ** 2)
    assert (loss, gradient.factor[...]) == pytest.approx((2 * squares, -2 * squares), rel=1e-3)


@pytest.mark.parametrize(
    ("task", "data", "message"),
    [
        (Sums(), {"x": np.eye(30), "answer": np.eye(30)}, "a dict with a 'question' and an 'answer'"),
        (Sums(), {"question": np.eye(30)}, "needs its 'answer'"),
        (Sums(), {"question": np.eye(30), "answer": -np.eye(30, dtype=int)}, "Number the values from 0"),
        (Scaling(), {"question": np.eye(30), "answer": np.eye(30)}, "is_right"),
        (Scaling(), {"train": sums(99, 8), "long": sums(5, 9)}, r"shape \(10,\).*given"),
        (em.tasks.Reasoning(), None, "reads no file"),
    ],
    ids=["no question", "no answer", "negative", "real", "other shape", "no data"],
)
def test_data_that_cannot_be_trained_on_is_refused_before_anything_is_written(task, data, message, tmp_path):
    with pytest.raises(em.InputError, match=message):
        em.fit(task, data, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_flags_of_eval_choose_between_descents_and_a_search():
    def solver(task, **asked):
        return dataclasses.astuple(task.with_descent(**dict.fromkeys(["steps", "rule", "restarts"]) | asked).solver)

    assert solver(Sums(restarts=4), evaluations=9) == (256, "accelerated", 1, "basin-hopping", 9)
    assert solver(Sums(), search="restarts", steps=5) == (5, "accelerated", 1, "restarts", 8192)
    assert solver(Sums(evaluations=9), search="restarts")[3:] == ("restarts", 9)
    assert solver(Sums(evaluations=9), restarts=3) == (256, "accelerated", 3, "basin-hopping", None)
    with pytest.raises(em.InputError, match="unknown search tabu"):
        Sums(search="tabu")
