"""Two equal groups of patterns at a distance d share an attractor exactly when β d² ≤ 4."""

import numpy as np
import pytest

import energy_models as em
from energy_models.hopfield import Memory

# Pairs at distances 0.01 and 1, which are 100 apart; a removed pattern; and two copies of an outlier.
PATTERNS = 500 + np.array([[0, 0], [100, 0], [7, 7], [0, 0.01], [100, 1], [1e6, 0], [1e6, 0]])


def lists(groups):
    return [group.tolist() for group in groups]


@pytest.fixture(scope="module")
def memory():
    return Memory(PATTERNS).remove(2)


@pytest.fixture(scope="module")
def tree(memory):
    return memory.merge_tree()


@pytest.mark.slow
def test_by_default_every_pattern_is_stable(memory):
    found = memory.attractors()
    assert (found.stable.tolist(), found.merged) == ([0, 1, 3, 4, 5, 6], [])
    assert lists(found.groups) == [[0], [1], [3], [4], [5, 6]]
    np.testing.assert_array_equal(found.states, np.float32(PATTERNS[[0, 1, 3, 4, 5]]))


@pytest.mark.parametrize(
    ("beta", "stable", "merged"),
    [(4.4, [1, 4, 5, 6], [[0, 3]]), (3.6, [5, 6], [[0, 3], [1, 4]]), (1e-5, [5, 6], [[0, 1, 3, 4]])],
)
def test_which_patterns_merge(memory, tree, beta, stable, merged):
    found = memory.replace(beta=beta).attractors()
    assert (found.stable.tolist(), lists(found.merged)) == (stable, merged)
    assert found.converged.all()
    np.testing.assert_allclose(found.states[0], PATTERNS[merged[0]].mean(0), atol=2e-3 / beta**0.5)
    assert lists(tree.groups(beta)) == lists(found.groups)


def test_each_group_splits_where_theory_says(tree):
    root, *others = tree.splits
    assert lists(root.parts) == [[0, 1, 3, 4], [5, 6]]
    assert [lists(split.parts) for split in others] == [[[0, 3], [1, 4]], [[1], [4]], [[0], [3]]]
    np.testing.assert_allclose([split.beta for split in others], [4e-4, 4, 4e4], rtol=0.07)
    assert np.unique(tree.counts).tolist() == [1, 2, 3, 4, 5]
    assert len(tree.betas) < 8 * np.log2(tree.betas[0] / tree.betas[-1]) / 3  # the empty ranges were skipped


def test_a_single_pattern_has_a_tree_without_splits(memory):
    tree = memory.remove([0, 1, 3, 4, 5]).merge_tree()
    assert (tree.splits, tree.counts.tolist(), lists(tree.groups(1.0))) == ([], [1], [[6]])


def test_the_figures_show_the_tree(tree):
    ax = em.plot.merge_tree(tree, labels=["a", "b", "removed", "$a$", "b2", "far", "copy"])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", r"\$a\$", "b", "b2", "far"]
    forks = sorted((a[0], a[1], b[1]) for a, b in ax.collections[0].get_segments() if a[0] == b[0])
    spans = [(1.5, 4), (0.5, 2.5), (2, 3), (0, 1)]
    np.testing.assert_allclose(forks, [(split.beta, *span) for split, span in zip(tree.splits, spans, strict=True)])
    np.testing.assert_array_equal(em.plot.attractor_count(tree).lines[0].get_data(), (tree.betas, tree.counts))
    with pytest.raises(ValueError, match="a name for each index up to 6"):
        em.plot.merge_tree(tree, labels="abc")
