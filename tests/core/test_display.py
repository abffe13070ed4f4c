import dataclasses
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import energy_models as em

NAME = '<script>alert("&")</script>'


def descend(step):
    return em.descend(lambda g: {"bowl": g**2, NAME: 10.0}, 1.0, steps=3, step=step, tol=1e-3)


@pytest.fixture(scope="module")
def runs():
    """One that falls, one that converges at once, one that rises and one that is NaN."""
    return jax.vmap(descend)(jnp.array([0.25, 0.5, 1.5, jnp.nan]))


def pick(runs, index):
    return jax.tree.map(lambda values: np.asarray(values)[index], runs)


def page(result):
    """Parsing fails unless the markup is well formed."""
    return ElementTree.fromstring(result._repr_html_())


def rows(result):
    return [[cell.text for cell in row] for row in page(result).iterfind(".//tbody/tr")]


@pytest.mark.parametrize(
    ("index", "text"),
    [
        (0, "3 steps, at the step limit; energy 11 → 10.0156; never rose"),
        (1, "1 of 3 steps, converged; energy 11 → 10; never rose"),
        (2, "3 steps, at the step limit; energy 11 → 74; rose by up to 48, first at step 0 → 1"),
        (
            slice(3),
            "3 examples, 1 to 3 of 3 steps, 2 at the step limit, 1 converged; mean energy 11 → 31.3385; "
            "1 of 3 failed, worst rise: 48",
        ),
    ],
)
def test_a_descent_is_one_line(runs, index, text):
    assert repr(pick(runs, index)) == f"Descent({text})"


def test_each_term_has_a_row_and_its_name_is_escaped(runs):
    run = dataclasses.replace(pick(runs, 2), state={NAME: np.zeros((2, 3))})
    assert rows(run) == [[NAME, "10", "10", "+0"], ["bowl", "1", "64", "+63"], ["total", "11", "74", "+63"]]
    assert page(run).find("code").text == f"{{{NAME}: float64[2,3]}}"
    assert "<script" not in run._repr_html_()


@pytest.mark.filterwarnings("error")
def test_a_large_batch_stays_small_and_shows_its_failures(runs):
    many = pick(runs, np.array([0] * 998 + [3, 2]).reshape(10, 100))
    lines = page(many).findall(".//polyline")
    assert (len(lines), sum("stroke-dasharray" in line.attrib for line in lines)) == (16, 2)
    assert not any("nan" in line.get("points") for line in lines)
    assert "10 × 100 examples" in repr(many)
    assert "1 non-finite" in repr(many)
    assert rows(em.check_monotone(many)) == [["9, 98", "0 → 1", "not finite"], ["9, 99", "0 → 1", "48"]]


def test_a_broken_promise_is_told_from_none(runs):
    assert "descent not promised" in repr(dataclasses.replace(pick(runs, 2), promised=np.False_))


def test_showing_compiles_nothing(runs, compilations):
    with compilations() as seen:
        repr(runs), runs._repr_html_()
    assert seen == []


@pytest.mark.parametrize(
    ("curves", "text"),
    [
        ([2.0, 1.0], "never rose"),
        ([2.0, 1.0, 1.5], "rose by up to 0.5, first at step 1 → 2"),
        ([2.0, np.inf], "not finite, first failed at step 0 → 1"),
        ([[2.0, 1.0]] * 3, "none of 3 rose"),
        ([[1.0, 2.0]] * 20, "20 of 20 failed, worst rise: 1"),
    ],
)
def test_a_verdict(curves, text):
    verdict = em.check_monotone(curves)
    assert repr(verdict) == f"Monotonicity({text})"
    assert f"{'✓' if verdict else '✗'} {text}" in "".join(page(verdict).itertext())
    assert len(rows(verdict)) == (12 if len(curves) == 20 else 0)


@pytest.mark.parametrize("transform", [jax.make_jaxpr, jax.grad], ids=["traced", "differentiated"])
def test_tracers_show_their_shapes(transform):
    shown = []

    def look(step):
        run = descend(step)
        shown.extend([repr(run), page(run).text])
        return run.energy[-1]

    transform(look)(0.25)
    assert shown[0] == shown[1]
    assert f"energy=float32[4], terms={{{NAME}: float32[4], bowl: float32[4]}}" in shown[0]


def test_a_traced_verdict_shows_its_shapes():
    shown = []
    jax.make_jaxpr(lambda curves: shown.append(page(em.check_monotone(curves)).text))(np.ones((2, 3), np.float32))
    assert shown == ["Monotonicity(ok=bool[2], worst_rise=float32[2], first_rise=int32[2])"]


@pytest.mark.parametrize(
    "change",
    [np.shape, lambda a: None, lambda a: 0, lambda a: a[:0], lambda a: a.mean(0), lambda a: a.astype(str)],
    ids=["shapes", "none", "axes", "empty", "mean", "strings"],
)
def test_what_tree_map_makes_of_a_run_still_shows(runs, change):
    changed = jax.tree.map(change, jax.device_get(runs))
    assert repr(changed).startswith("Descent(state=")
    assert page(changed).text == repr(changed)


def test_a_run_of_no_steps_and_one_whose_arrays_were_donated():
    run = em.descend(lambda g: g**2, 2.0, steps=0)
    assert rows(run) == [["total", "4", "4", "+0"]]
    run.energy.delete()
    assert "energy=float32[1]" in repr(run)
