# %% [markdown]
# # The Associative Transformer's workspace
#
# An Associative Transformer is a vision transformer (ViT) in which each layer has a small memory, called its
# workspace. The memory consists of a few vectors, called slots. The tokens of a batch compete to write to the slots,
# and then every token reads them with one Hopfield update. We train one layer with eight slots, and look at the write
# and the read.

# %%
import tempfile

import jax
import matplotlib.pyplot as plt
import numpy as np
from flax import nnx
from IPython.display import display

import energy_models as em


class Quick(em.tasks.Classify):
    def figures(self, model, fold):
        return {}  # the run's report needs none: we draw our own


folder, data = tempfile.TemporaryDirectory(), em.data.fashion_mnist()
published = {"norms": "all", "write_gradient": False}
size = em.tasks.ClassifierSettings(dim=32, hidden=64, depth=1, slots=8, write_heads=2, top_k=8, **published)
adamw = em.AdamW(learning_rate=2e-3)  # as in the paper; the task's default adds Muon
task = Quick(model=size, optimizer=adamw, steps=300, batch_size=32, eval_examples=320, against=())
run = em.fit(task, data, out=folder.name)
model = run.model

test = em.data.take(data.splits["test"], np.arange(320))
trace = jax.jit(lambda model: model.trace(test["image"]))
workspace, broadcast = model.body.layers[0].workspace, jax.device_get(trace(model).broadcasts[0])
tokens = broadcast.tokens[:32]
print(f"test accuracy on ten kinds of clothes: {run.results['test']['accuracy']:.2f}")
folder.cleanup()

# %% [markdown]
# ## The write is a competition
#
# A batch of 32 images has 512 tokens. Each slot has two attention heads, and each head takes only the eight tokens
# that it scores highest. The figure shows the four images whose patches were chosen most often.

# %% alt=["Four images, with each patch coloured by how often it was chosen."]
write = jax.device_get(jax.jit(em.nn.Workspace.write)(workspace, tokens))
votes = np.bincount(write.chosen.ravel(), minlength=512).reshape(32, 16)
print(f"{write.chosen.size} choices fell on {np.count_nonzero(votes)} of {votes.size} tokens")

_, axes = plt.subplots(1, 4, figsize=(10, 2.1), layout="constrained")
for ax, index in zip(axes, np.argsort(-votes.sum(1)), strict=False):
    em.plot.patch_map(test["image"][index], votes[index], label="times chosen", limits=(0, votes.max()), ax=ax)

# %% [markdown]
# ## The read is a descent
#
# Each token descends a Hopfield energy whose patterns are the slots. The model takes one step, and we take three.

# %% alt=["The energies of 16 tokens fall in the first step and then stay level."]
read = jax.device_get(jax.jit(lambda tokens: workspace.read(tokens, steps=3))(tokens[0]))
em.plot.energy(read).set_title("The 16 tokens of one image")
display(read)

# %% [markdown]
# ## The slots become alike
#
# The energy hardly changed after the first step, and all tokens ended at similar energies. The reason is in the
# slots. They start as random directions, but during training many become near copies of one another. How many do so
# depends on the seed, and even on rounding. Over four seeds, the mean cosine between two slots was between 0.5 and 1.

# %% alt=["The cosines between the slots, in a new workspace and after training."]
fresh = em.nn.Workspace(32, slots=8, slot_dim=16, heads=2, rngs=nnx.Rngs(0))

figure, axes = plt.subplots(1, 2, figsize=(7, 3), layout="constrained")
for ax, (name, module) in zip(axes, {"a new workspace": fresh, "after training": workspace}.items(), strict=True):
    slots = np.asarray(module.memory[...])
    slots = slots / np.linalg.norm(slots, axis=1, keepdims=True)
    shades = ax.imshow(slots @ slots.T, cmap="RdBu", vmin=-1, vmax=1)
    ax.set(title=name, xlabel="slot", ylabel="slot")
    print(f"{name}: the mean cosine between two slots is {(slots @ slots.T)[np.triu_indices(8, 1)].mean():.2f}")
figure.colorbar(shades, ax=axes, label="cosine");

# %% [markdown]
# If all tokens recall nearly the same vector, the read only adds a constant bias. We can test that by replacing every
# slot with the mean of the slots, which should then change few predictions.

# %%
averaged = nnx.clone(model)
memory = averaged.body.layers[0].workspace.memory
memory[...] = np.tile(np.mean(memory[...], axis=0), (8, 1))
before, after = (np.argmax(trace(one).logits, axis=1) for one in (model, averaged))
print(f"predictions that changed: {np.sum(before != after)} of {len(before)}")

# %% [markdown]
# This notebook uses the write as it was published. The library's tasks use another write by default, which keeps the
# slots different from one another. Remove `write_gradient` from the settings above to see it.
#
# This run is far too short to rank models. In our longer runs, the tasks' default write beats a ViT with as many
# parameters on one of two tasks, and the published write beats it on neither.
# [Results](../docs/results/associative-transformer.md) has the scores. Pass `against=("vit",)` to train
# that ViT as a baseline.
