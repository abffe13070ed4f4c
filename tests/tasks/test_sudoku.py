import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_grads

import energy_models as em
from energy_models import cli
from energy_models.cli.flags import configure
from energy_models.data import sudoku
from energy_models.data.in_memory import as_dataset
from energy_models.data.sudoku_files import as_puzzle
from energy_models.kernels.entmax import entmax
from energy_models.plot.style import ALARM
from energy_models.problems.reasoning import sparsemax_loss
from energy_models.tasks import Sudoku, SudokuSettings

PUZZLES, SOLUTIONS = sudoku.generate(8, seed=99)
# Arto Inkala's "AI Escargot", and the first puzzle of top95
HARD = np.stack(
    [
        as_puzzle("1....7.9..3..2...8..96..5....53..9...1..8...26....4...3......1..4......7..7...3.."),
        as_puzzle("4.....8.5.3..........7......2.....6.....8.4......1.......6.3.7.5..2.....1.4......"),
    ]
)


def lines(*columns):
    return "".join(",".join("".join(map(str, grid)) for grid in row) + "\n" for row in zip(*columns, strict=True))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    fitting = {"steps": 500, "optimizer": em.AdamW(learning_rate=0.015, weight_decay=0)}
    task = Sudoku(**fitting, data_weight=200, generated=4000, eval_examples=16, descent_steps=128)
    task = dataclasses.replace(task, study_searches=("douglas-rachford",))
    return em.fit(task, out=tmp_path_factory.mktemp("sudoku") / "run")


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr("energy_models.training.devices.start_jax", lambda **_: None)

    def run(*words):
        try:
            status = cli.main(list(map(str, words))) or 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_projection_is_the_sparsemax_and_the_gradient_of_its_lagrangian(rng, assert_close, float64):
    project = em.Simplex()
    x = rng.normal(size=(40, 9)) * np.geomspace(0.01, 10, 40)[:, None]
    shares, target = jax.jit(project)(x), np.eye(9)[rng.integers(9, size=40)]
    assert_close(shares, jax.jit(jax.vmap(lambda row: entmax(row, 2)[0]))(x))
    assert_close(jax.jit(jax.grad(lambda x: sparsemax_loss(x, target).sum()))(x), shares - target)
    check_grads(jax.jit(project), (x,), order=1, modes=["fwd"], eps=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["accelerated", "backtracking", "fixed"])
def test_each_rule_finds_a_minimum_on_the_simplex_from_a_wrong_corner(rule):
    wanted, start = jnp.array([0.9, 0.5, -1.0]), jnp.array([0.0, 0.0, 500.0])
    step = Sudoku().build({}, nnx.Rngs(0)).step_rule(rule)
    run = em.descend(lambda p: jnp.sum((p - wanted) ** 2) / 2, start, steps=40, step=step, activation=em.Simplex())
    em.assert_monotone(run)
    assert run.status != em.Status.STALLED
    np.testing.assert_allclose(run.activation, [0.7, 0.3, 0], atol=2e-3)


@pytest.mark.parametrize(
    ("flags", "size"), [("", 128), ("--model.kind et", 8), ("--model.kind et --batch-size 128", 128)]
)
def test_the_batch_size_follows_the_kind_unless_it_is_given(flags, size):
    assert configure("sudoku", None, flags.split()).batch_size == size


def test_puzzles_that_share_a_solution_stay_in_one_split(rng):
    names = np.stack([[0, *rng.permutation(9) + 1] for _ in range(5)])
    data = as_dataset({"puzzle": names[:, PUZZLES].reshape(-1, 81), "solution": names[:, SOLUTIONS].reshape(-1, 81)})
    (fold,) = Sudoku().split(data)
    parts = [em.data.take(part, np.arange(len(part)))["solution"] for part in (fold.train, fold.validation, fold.test)]
    assert list(map(len, parts)) == [30, 5, 5]
    assert [sudoku.solution_groups(part).max() + 1 for part in parts] == [6, 1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines(PUZZLES[:3], SOLUTIONS[:3]) + lines(PUZZLES[3:]), "line 4: has no solution"),
        (lines(PUZZLES[:2], SOLUTIONS[:2]), "needs three solutions"),
        (lines(SOLUTIONS), "no blanks to score"),
    ],
    ids=["unsolved", "few", "full"],
)
def test_files_that_cannot_train(text, message, tmp_path):
    (tmp_path / "puzzles.csv").write_text(text)
    with pytest.raises(em.InputError, match=message):
        em.fit(Sudoku(), tmp_path / "puzzles.csv", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_each_model_gets_the_search_that_suits_it_unless_one_is_named():
    et = em.tasks.SudokuSettings(kind="et")
    assert (Sudoku().solver.search, Sudoku(model=et).solver.search) == ("douglas-rachford", "restarts")
    assert Sudoku(model=et, search="basin-hopping").solver.search == "basin-hopping"


def test_arrays_from_python_are_checked(tmp_path):
    with pytest.raises(em.InputError, match="does not solve its puzzle"):
        em.fit(Sudoku(), {"puzzle": PUZZLES, "solution": SOLUTIONS[::-1]}, out=tmp_path)
    with pytest.raises(em.InputError, match="'puzzle' of 81 integers"):
        em.fit(Sudoku(), {"puzzle": PUZZLES / 9, "solution": SOLUTIONS}, out=tmp_path)


@pytest.mark.slow
def test_the_hopfield_network_learns_the_rules_and_gains_from_steps(trained):
    results = trained.results
    assert results["test"]["solved"] >= 0.9
    assert (results["descent"]["rose"], results["descent"]["stalled"], results["descent"]["promised"]) == (0, 0, True)
    curve = results["study"]["convergence"]["score"]
    assert curve == sorted(curve)
    assert (curve[2], curve[-1]) == (0, results["test"]["solved"])
    assert np.sum(np.linalg.svd(trained.model.matrix, compute_uv=False) > 0.5) == 249
    searched = results["study"]["searches"]["test"]["score"]["douglas-rachford"]
    assert (searched[2], searched[-1]) == (0, 1)
    report = (trained.path / "report.html").read_text()
    assert "strong prior" in report
    assert "100.0% by Douglas–Rachford" in report
    assert "is 1.000, and higher is better" in report
    assert "at the difficulty" not in report


@pytest.mark.slow
def test_the_search_solves_what_a_descent_cannot_and_finished_puzzles_stop_costing(trained):
    puzzles, model = np.concatenate([sudoku.generate(60, seed=98)[0], HARD]), trained.model
    found, cost = jax.jit(lambda model: model.search_each(puzzles))(model)
    assert sudoku.solves(np.asarray(model.decode(found.state)), puzzles).all()
    assert found.reached.all()
    spent = found.evaluations.sum(1)
    assert spent.max() > 10 * np.median(spent)
    assert cost <= 1.5 * spent.sum()
    assert not sudoku.solves(model.solve(HARD, method="descent").answer, HARD).all()


@pytest.mark.slow
def test_a_pasted_puzzle_is_said_to_be_solved_only_if_it_is(trained):
    assert Sudoku.show(trained.model, PUZZLES[0].reshape(9, 9), evaluations=512).get_suptitle().startswith("Solved.")
    figure = Sudoku.show(trained.model, "55" + "." * 79, evaluations=512)
    assert "impossible, as row 1 has more than one 5" in figure.get_suptitle()
    assert [text.get_color() for text in figure.axes[1].texts[:2]] == [ALARM, ALARM]
    assert all(line.get_ydata()[-1] > 1e-3 for line in figure.axes[2].lines[:2])


def test_a_puzzle_may_be_text_a_list_or_nine_rows():
    text = "".join(map(str, PUZZLES[0]))
    rows = [text[start : start + 9] for start in range(0, 81, 9)]
    forms = text, text.replace("0", "."), "\n    ".join(["", *rows, ""]), rows, list(text), PUZZLES[0].tolist()
    for form in (*forms, PUZZLES[0].reshape(9, 9).astype(float)):
        np.testing.assert_array_equal(as_puzzle(form), PUZZLES[0])


@pytest.mark.parametrize(
    ("puzzle", "message"),
    [
        ([0] * 10 + [10] + [0] * 70, "row 2, column 2 holds 10"),
        ([1.5] * 81, "holds 1.5"),
        ([0] * 80, r"shape \(80,\)"),
        ([[1, 2], [3]], "nine rows of nine"),
        ("1" + "." * 79, "has 80 cells"),
        (lines(PUZZLES[:2]), "holds 2 puzzles"),
    ],
    ids=["ten", "half", "short", "ragged", "short text", "two"],
)
def test_what_is_no_puzzle_is_refused(puzzle, message):
    with pytest.raises(em.InputError, match=message):
        as_puzzle(puzzle)


def test_the_model_refuses_a_digit_of_ten():
    model = nnx.eval_shape(lambda: Sudoku().build({}, nnx.Rngs(0)))
    for call in (model, model.search, lambda puzzle: model.solve([puzzle])):
        with pytest.raises(em.InputError, match="got 10"):
            call(np.array([10] + [0] * 80))


@pytest.mark.slow
def test_solve_prints_the_answers_and_counts_those_that_break_a_rule(trained, command, tmp_path):
    unsolvable = np.zeros((1, 81), np.uint8)
    unsolvable[0, [*range(8), 17]] = np.arange(1, 10)
    (tmp_path / "puzzles.txt").write_text("quiz\n" + lines(PUZZLES[:2]) + lines(unsolvable))
    status, out, err = command("solve", trained.path, tmp_path / "puzzles.txt", "--evaluations", 2000)
    assert "at most 2,000" in err
    assert (status, out[:164], len(out)) == (0, lines(SOLUTIONS[:2]), 246)
    assert "1 of 3 answers break the rules: line 4." in err
    assert "3 of 3 answers" in command("solve", trained.path, tmp_path / "puzzles.txt", "--descent-steps", 2)[2]

    (tmp_path / "puzzles.txt").write_text(lines(PUZZLES)[:-2])
    status, out, err = command("solve", trained.path, tmp_path / "puzzles.txt")
    assert (status, out) == (2, "")
    assert "line 8: has 80 cells" in err


@pytest.mark.slow
def test_eval_scores_puzzles_without_solutions_beside_forced_cells(trained, command, tmp_path):
    (tmp_path / "puzzles.txt").write_text(lines(PUZZLES))
    flags = "--descent-steps", 2, "--rule", "backtracking", "--restarts", 2
    results = json.loads(command("eval", trained.path, "--data", tmp_path / "puzzles.txt", *flags)[1])
    assert (results["test"], results["baselines"]) == ({"solved": 0}, {"forced_cells": {"solved": 1}})
    model = trained.with_descent(steps=3, rule="fixed", restarts=4).task.build({}, nnx.Rngs(0))
    assert dataclasses.astuple(model.solver)[:3] == (3, "fixed", 4)


@pytest.mark.slow
def test_eval_searches_within_a_budget(trained, command, tmp_path):
    (tmp_path / "puzzles.txt").write_text(lines(HARD))
    results = json.loads(command("eval", trained.path, "--data", tmp_path / "puzzles.txt", "--evaluations", 4)[1])
    assert (results["evaluations"], results["test"]) == (4, {"solved": 0, "evaluations": 4})
    assert (results["descent"]["examples"], results["descent"]["rose"]) == (len(HARD), 0)
    for flags, message in [
        (("--rule", "lbfgs"), "lies on a simplex"),
        (("--evaluations", 0), "whole number from 1"),
        (("--evaluations", 9, "--restarts", 2), "only one of the two"),
        (("--search", "douglas-rachford", "--descent-steps", 2), "cannot honour --descent-steps"),
    ]:
        status, _, err = command("eval", trained.path, *flags)
        assert (status, message in err) == (2, True)


@pytest.mark.slow
def test_the_energy_transformer_learns_from_its_minima():
    task = Sudoku(model=SudokuSettings(kind="et"), training_depth=12)
    model, optimizer = task.build({}, nnx.Rngs(0)), task.optimizer.build(60)
    batch = {"puzzle": PUZZLES[:2], "solution": SOLUTIONS[:2]}

    @jax.jit
    def update(model, opt_state):
        loss, gradient = jax.value_and_grad(task.loss)(model, batch, jax.random.key(0))
        changes, opt_state = optimizer.update(gradient, opt_state, model)
        return jax.tree.map(jnp.add, model, changes), opt_state, loss, gradient

    opt_state, history = optimizer.init(model), []
    for _ in range(60):
        model, opt_state, loss, gradient = update(model, opt_state)
        history.append(loss)
    assert all(leaf.any() for leaf in jax.tree.leaves(gradient))
    assert history[-1] < 0.6 * history[0]
