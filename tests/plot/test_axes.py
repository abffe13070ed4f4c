import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import energy_models as em


def bowl(g):
    return jnp.sum(g**2)


def descent(step=0.25):
    return em.descend(bowl, np.array([1.0, 2.0]), steps=2, step=step)


def wells(g):
    return (g[0] ** 2 - 1) ** 2 + g[1] ** 2


TREE = em.hopfield.MergeTree(np.array([8.0, 2.0]), np.arange(2), np.array([[0, 1], [0, 0]]))
ARGUMENTS = {
    "animation": lambda: (descent(), np.zeros((3, 2, 2))),
    "attractor_count": lambda: (TREE,),
    "barrier": lambda: (em.analysis.barrier(wells, np.array([-1.0, 0]), np.array([1.0, 0])),),
    "census": lambda: (em.analysis.Census(None, None, np.array([-1.0]), np.array([2]), np.array([0, 0])),),
    "energy": lambda: (descent(),),
    "graph": lambda: ([0], [1], [0.0, 1.0]),
    "image_grid": lambda: (np.zeros((1, 1, 2, 2, 1)),),
    "learning_curve": lambda: ({"model": {10: {"accuracy": 0.5}}},),
    "merge_tree": lambda: (TREE,),
    "patch_map": lambda: (np.zeros((2, 2)), np.arange(4)),
    "plane": lambda: (em.analysis.plane(bowl, np.eye(2), points=3),),
    "recall": lambda: (em.analysis.capacity_curve(4, [1], sets=1, starts=1, separation="classical"),),
    "sliders": lambda: (lambda top: jnp.array([top, 0.0]),),
    "sweep": lambda: (em.analysis.sweep(descent, step=[0.1, 2.0]),),
    "terms": lambda: (descent(),),
    "training": lambda: ({"run": [{"step": 1, "loss": 1.0}]},),
}


@pytest.mark.filterwarnings("ignore:Animation was deleted")
@pytest.mark.parametrize("name", em.plot.__all__)
def test_every_plot_draws_on_the_axes_that_it_is_given(name):
    given, figures = Figure(figsize=(3, 2)).subplots(1, 2), pyplot.get_fignums()
    options = {"animation": {"ax": given}, "sliders": {"ax": given[0], "top": [1.0]}}.get(name, {"ax": given[0]})
    result = getattr(em.plot, name)(*ARGUMENTS[name](), **options)
    assert [ax.has_data() for ax in given] == [True, name == "animation"]
    assert result is given[0] or name in ("animation", "sliders")
    assert pyplot.get_fignums() == figures
