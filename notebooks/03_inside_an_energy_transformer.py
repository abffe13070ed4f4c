# %% [markdown]
# # Inside an Energy Transformer
#
# We train a tiny Energy Transformer to fill in hidden patches, and watch it work. Its forward pass is three steps
# down one energy, with the same weights at each step.

# %%
import tempfile

import jax
import matplotlib.pyplot as plt
import numpy as np
from IPython.display import display

import energy_models as em


class Quick(em.tasks.ETImages):
    def figures(self, model, fold):
        return {}  # the run's report needs none: we draw our own


folder = tempfile.TemporaryDirectory()
size = em.tasks.ImageSettings(dim=48, heads=4, head_dim=12, memories=96, steps=3)
task = Quick(model=size, steps=300, batch_size=16, eval_examples=96, optimizer=em.AdamW(learning_rate=1e-2))
run = em.fit(task, out=folder.name)
model = run.model

for name, scores in {"this model": run.results["test"], **run.results["baselines"]}.items():
    print(f"{name:18} error on hidden pixels {scores['masked_mse']:.3f}")

# %% [markdown]
# A few seconds of training beat the mean image, but not the other two baselines. `make demo` trains a larger model
# for longer.
#
# ## The forward pass is a descent
#
# Each of the 16 patches is a token, and a hidden one starts as a learned vector. `em.Record` decodes the state after
# every step. We let the descent go on far past the three steps of training.

# %%
images = em.data.take(em.data.fashion_mnist().splits["test"], np.arange(32))["image"]
hidden = np.random.default_rng(0).permuted(np.tile(np.arange(16) < 8, (32, 1)), axis=1)
pixels = hidden.reshape(32, 4, 4, 1).repeat(7, axis=1).repeat(7, axis=2)
masked = np.where(pixels, np.nan, images)


@jax.jit
@jax.vmap
def follow(image, hidden):
    return model.descend(image, hidden, steps=30, record=em.Record(lambda x: (x, model.decode(x))))


descents = jax.device_get(follow(images, hidden))
states, decoded = descents.records
display(descents)

# %%
steps = [0, 1, 2, 3, 10, 30]
grid = np.concatenate([masked[:, None], decoded[:, steps], images[:, None]], axis=1)
em.plot.image_grid(grid[:4], columns=["input", *(f"step {t}" for t in steps), "original"]);

# %% [markdown]
# ## Lower is not better
#
# The energy goes on falling, but the completion is best near the third step. Training shaped the first three steps
# of the path, and never saw the minimum.

# %%
errors = np.mean((decoded - images[:, None]) ** 2, axis=(0, 2, 3, 4), where=pixels[:, None])

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
em.plot.terms(jax.tree.map(lambda values: values[0], descents), relative=True, ax=left).set_title("the first image")
right.plot(errors, marker="o", markersize=3)
right.axvline(3, color="black", linestyle=":", label="steps in training")
right.set(xlabel="step", ylabel="error on hidden pixels", title="all 32 images", ylim=(0, 1.1 * errors.max()))
right.legend(frameon=False)
print("the error is least at step", errors.argmin())

# %% [markdown]
# ## Where the energy sits
#
# Both terms are sums over tokens, so each patch has its share. Attention is the only way for a hidden patch to learn
# of the others. The memory term acts on each token alone.

# %%
terms = jax.device_get(jax.jit(lambda x: model.body.energy(model.body.norm(x), per="token"))(states[0, 3]))

_, axes = plt.subplots(1, 3, figsize=(9, 2.6), layout="constrained")
em.plot.image_grid(masked[None, :1], ax=axes[0]).set_title("input")
for ax, (name, values) in zip(axes[1:], terms.items(), strict=True):
    em.plot.patch_map(images[0], values[1:], ax=ax).set_title(f"{name}, after step 3")  # token 0 is CLS

# %% [markdown]
# ## What the memories hold
#
# A memory is a direction in the space of tokens, so the decoder can draw it as a patch. Here are the 24 strongest,
# with grey for zero.

# %%
patches = np.asarray(model.decode_memories())
strongest = patches[np.argsort(-np.sum(patches**2, axis=(1, 2, 3)))[:24]]
em.plot.image_grid((0.5 + strongest / (2 * abs(strongest).max((1, 2, 3), keepdims=True))).reshape(3, 8, 7, 7, 1))
folder.cleanup()
