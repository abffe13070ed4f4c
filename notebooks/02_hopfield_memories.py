# %% [markdown]
# # Hopfield memories: what they hold, and from how far they recall
#
# Every memory here is one call to `em.retrieve`, and `separation` picks its energy. Nothing is trained.

# %%
import matplotlib.pyplot as plt
import numpy as np

import energy_models as em

images = em.data.take(em.data.fashion_mnist().splits["train"], np.arange(500))["image"]
patterns = 2 * images.reshape(500, -1) - 1
known = np.arange(784) < 392
queries = np.where(known, patterns[:8], 0)

# %% [markdown]
# ## Dense and sparse recall
#
# We store 500 pictures and hide the lower half of eight. At this low β the softmax blends many of them. Sparsemax
# gives most patterns a weight of exactly zero, and recalls far more sharply.

# %%
options = {"beta": 0.02, "similarity": "distance"}
runs = {
    name: em.retrieve(patterns, queries, steps=8, clamp=known, separation=name, **options)
    for name in ("softmax", "sparsemax")
}
rows = np.stack([np.where(known, queries, np.nan), *(run.state for run in runs.values()), patterns[:8]])
em.plot.image_grid((rows.reshape(4, 8, 28, 28, 1) + 1) / 2, rows=["query", *runs, "stored"])
em.plot.energy(runs, relative=True)

for name, run in runs.items():
    em.assert_monotone(run)
    weights = em.hopfield.pattern_weights(patterns, run.state, separation=name, **options)
    print(f"{name}: patterns with any weight, by query: {(weights > 0).sum(1)}")

# %% [markdown]
# ## Capacity
#
# Now we store random ±1 patterns of 100 units, start at one of them, and see whether the state stays. The classical
# network fails at about 0.14 patterns a unit. A steeper function of the overlap holds far more. Bands span two
# sets of patterns.

# %%
models = {
    "classical": {"separation": "classical"},
    "cubic": {"separation": "polynomial", "power": 3},
    "exponential": {"separation": "exponential", "beta": 1.0},
}
counts = [5, 14, 20, 40, 200, 500, 1000]
effort = {"starts": 12, "sets": 2, "steps": 8}
capacity = {name: em.analysis.capacity_curve(100, counts, **effort, **model) for name, model in models.items()}

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
em.plot.recall(capacity, ax=left).set_xscale("log")
em.plot.recall(capacity, measure="exact", ax=right).set_xscale("log");

# %% [markdown]
# ## Basins
#
# With 10 patterns stored, how many bits of a query can be wrong? At one half, the query says nothing.

# %%
shares = [0, 0.2, 0.3, 0.35, 0.4, 0.45, 0.5]
em.plot.recall({name: em.analysis.basin_curve(100, 10, shares, sets=1, **model) for name, model in models.items()});

# %% [markdown]
# ## The landscape
#
# A basin is a valley of the energy. We store three pictures, and draw the energy on the plane through them. Then we
# start from 60 random blends of the three, and count where they end. At the low β there is one valley, around a blend.
# At the high one each picture has its own.

# %%
three = patterns[:3]
starts = np.random.default_rng(0).dirichlet(np.ones(3), 60) @ three


def energy(g, beta):
    return em.energies.modern_hopfield(g, three, beta, similarity="distance")


_, planes = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
_, bars = plt.subplots(1, 2, figsize=(9, 1.7), layout="constrained")
for beta, above, below in zip((0.002, 0.03), planes, bars, strict=True):
    runs = em.retrieve(three, starts, beta=beta, steps=99, tol=1e-4, similarity="distance", record=em.Record())
    surface, found = em.analysis.plane(energy, three, args=(beta,), points=41), em.analysis.census(runs)
    em.plot.plane(surface, {"descents": runs.records[:12]}, ax=above).set_title(f"β = {beta}")
    em.plot.census(found, ax=below).set_title(f"β = {beta}")
    print(f"attractors at β = {beta}: {len(found)}")
