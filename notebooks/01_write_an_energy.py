# %% [markdown]
# # Write an energy, descend it, break it
#
# We store some pictures, damage one, and get it back by descending an energy. Then we break the descent in two ways,
# and let the checks say what went wrong.

# %%
import jax
import jax.numpy as jnp
import numpy as np
from IPython.display import display

import energy_models as em

images = em.data.take(em.data.fashion_mnist().splits["train"], np.arange(32))["image"]
patterns = jnp.asarray(images.reshape(32, -1))
query = patterns[1].at[14 * 28 :].set(0.3) + 0.2 * jax.random.normal(jax.random.key(0), (784,))

# %% [markdown]
# ## An energy is a function
#
# This one is low near each stored pattern $x_\mu$, and $\beta$ says how near:
#
# $$E(g) = -\frac1\beta \log \sum_\mu \exp\left(-\frac\beta2 \lVert g - x_\mu \rVert^2\right)$$
#
# `descend` steps along its gradient, and keeps the energy after each step.


# %%
def energy(g, beta):
    return -jax.nn.logsumexp(-beta / 2 * jnp.sum((g - patterns) ** 2, axis=1)) / beta


run = em.descend(energy, query, steps=12, step=0.3, args=(1.0,), record=em.Record(every=2))
em.assert_monotone(run)
display(run)

# %%
em.plot.image_grid(run.records.reshape(1, -1, 28, 28, 1), columns=[f"step {t}" for t in range(0, 13, 2)])
em.plot.energy(run);

# %% [markdown]
# ## Compare several β
#
# At a large β the nearest pattern wins. At a small one the wells merge, and the state ends in a blend. A new β does
# not compile again. The curves are drawn from their own start, because a small β adds a large constant.

# %%
runs = {f"β = {beta}": em.descend(energy, query, steps=30, step=0.3, args=(beta,)) for beta in (0.003, 0.03, 0.1, 1.0)}

em.plot.image_grid(np.reshape([run.state for run in runs.values()], (1, -1, 28, 28, 1)), columns=list(runs))
em.plot.energy(runs, relative=True);

# %% [markdown]
# ## Break it with a long step
#
# This energy falls under any step below 2. Past that, the state overshoots by more each time.

# %%
too_long = em.descend(energy, query, steps=8, step=2.1, args=(1.0,))
try:
    em.assert_monotone(too_long)
except em.EnergyRose as error:
    print(error)

# %% [markdown]
# `Backtracking` shortens a step until the energy falls, so it cannot rise, however badly it starts.

# %%
searched = em.descend(energy, query, steps=8, step=em.Backtracking(1e6), args=(1.0,))
print(em.Status(int(searched.status)).name, "after steps of", searched.step_sizes)
em.plot.energy({"fixed step of 2.1": too_long, "backtracking": searched});

# %% [markdown]
# ## Try it yourself
#
# In a running notebook this figure has sliders. Push the step past 2, and the rises are marked. Moving a slider
# compiles nothing.

# %%
em.plot.sliders(
    lambda beta, step: em.descend(energy, query, steps=12, step=step, args=(beta,)),
    beta=np.geomspace(0.001, 10, 9),
    step=np.linspace(0.1, 2.3, 12),
)

# %% [markdown]
# ## Break it with a wrong gradient
#
# Some faults leave the curve falling. Here a `stop_gradient` hides one term from the update. The curve passes, but
# `assert_descends` also compares the gradient with finite differences. Put it in your own tests.


# %%
def faulty(g, beta):
    return {"memory": energy(g, beta), "sparsity": 0.05 * jnp.sum(jax.lax.stop_gradient(g) ** 2)}


print("the curve falls:", bool(em.check_monotone(em.descend(faulty, query, steps=5, args=(1.0,)))))
try:
    em.testing.assert_descends(faulty, query, steps=5, args=(1.0,))
except AssertionError as error:
    print(error)
