"""The figures of a completion model."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float
from matplotlib.figure import Figure

from energy_models import plot
from energy_models.core.recording import Record
from energy_models.core.result import Descent
from energy_models.nn import ImageCompleter, ImageET
from energy_models.plot.style import captioned
from energy_models.tasks.et_images.pictures import Completer, hidden_pixels, predict
from energy_models.tasks.images import is_picture
from energy_models.tasks.panels import total_and_terms
from energy_models.training.effort import options_for_one_call

Images = Float[np.ndarray, "B H W C"]

_MAX_COLUMNS = 13
_MAX_HEADS = 12
_MEMORY_GRID = (6, 16)


def of_run(model: ImageCompleter, images: Images, hidden: Bool[np.ndarray, "B N"]) -> dict[str, Figure]:
    """Completions and, for an Energy Transformer, how they came about."""
    options = options_for_one_call(sum(map(np.size, jax.tree.leaves(nnx.state(model, nnx.Param)))))

    def computed(fn: Callable[..., Any]) -> Any:
        """As one program, and then on the host, where slicing the result compiles nothing."""
        return jax.device_get(jax.jit(lambda *inputs: fn(*inputs), compiler_options=options)(model, images, hidden))

    if not isinstance(model, ImageET):
        return {"completions": completions(model, images, hidden, *computed(predict))}

    runs, blind, memories, token_terms = computed(_followed)
    masked = masked_images(model, images, hidden)
    figures = {
        "completions": completions(model, images, hidden, runs.records[:, -1], runs),
        "steps": _steps(masked[:4], runs.records[:4], images[:4], blind),
        "energy": total_and_terms(runs, "the same images"),
    }
    if memories is not None:
        figures["memories"] = _memories(memories)
    if token_terms is not None:
        figures["token_energy"] = _token_energy(token_terms, masked[0], images[0])
    return figures


def _followed(model: ImageET, images: Array, hidden: Array) -> tuple[Descent, Array, Array | None, Any]:
    """The descents, the steps of one that sees nothing, the decoded memories, and the first image's energy by token."""
    follow = jax.vmap(lambda image, hidden: model.descend(image, hidden, record=Record(model.decode)))
    both = follow(jnp.concatenate([images, images[:1]]), jnp.concatenate([hidden, jnp.ones_like(hidden[:1])]))
    block, token_terms = nnx.clone(model.body), None
    if is_picture(images.shape) and (block.memories is not None or block.wq is not None):
        block.terms = nnx.data({})  # a user's own term need not split by token
        token_terms = block.energy(both.activation[0], per="head_token")
    memories = None if block.memories is None else model.decode_memories()
    return jax.tree.map(lambda values: values[:-1], both), both.records[-1:], memories, token_terms


def completions(
    model: Completer, images: Images, hidden: Bool[np.ndarray, "B N"], predictions: Images, runs: Descent | None
) -> Figure:
    """Masked input, completion and original, with each image's energy curve under it."""
    masked = masked_images(model, images, hidden)
    grid = drawable(np.stack([masked, np.where(np.isnan(masked), predictions, images), images]), images)
    side = 1.0 if len(images) > 2 else 2.0
    figure = captioned(
        "Test images with hidden patches (blue), the model's completion, and the original."
        + ("" if runs is None else " Below, each image's energy at each step of the descent."),
        side * len(images) + 1.1,
        side * (3 if runs is None else 4) + 0.3,
    )
    layout = figure.add_gridspec(3 if runs is None else 4, len(images), wspace=0, hspace=0)
    ax = plot.image_grid(grid, rows=["input", "completion", "original"], ax=figure.add_subplot(layout[:3, :]))
    ax.set_aspect("auto")
    first = None
    for index in range(0 if runs is None else len(images)):
        ax = figure.add_subplot(layout[3, index], sharey=first)
        plot.energy(jax.tree.map(lambda values, index=index: values[index], runs), ax=ax)
        ax.tick_params(labelsize=7, labelleft=first is None)
        ax.set(xticks=[0, ax.lines[0].get_xydata()[-1, 0]], ylabel="energy" if first is None else "")  # type: ignore[index,call-overload]
        ax.set_xlabel("step", fontsize=8, labelpad=-6)
        if legend := ax.get_legend():
            legend.remove()
        first = first or ax
    return figure


def masked_images(model: Completer, images: Images, hidden: Bool[np.ndarray, "B N"]) -> np.ndarray:
    """The images with NaN where they are hidden."""
    return np.where(hidden_pixels(hidden, model.image_shape, model.patch_size), np.nan, images)


def drawable(grid: np.ndarray, originals: Images | np.ndarray) -> np.ndarray:
    """Images as they are; tokens as heat maps of N × D, scaled by the originals."""
    if is_picture(grid.shape):
        return grid
    low, high = float(originals.min()), float(originals.max())
    return (grid.reshape(*grid.shape[:3], -1, 1) - low) / ((high - low) or 1)


def _steps(masked: np.ndarray, decoded: Float[Array, "B steps+1 H W C"], images: Images, blind: Array) -> Figure:
    shown = np.unique(np.linspace(0, decoded.shape[1] - 1, _MAX_COLUMNS).round().astype(int))
    rows = np.concatenate([masked[:, None], decoded[:, shown], images[:, None]], axis=1)
    nothing = np.full_like(rows[:1, :1], np.nan)
    grid = np.concatenate([rows, np.concatenate([nothing, blind[:, shown], np.ones_like(nothing)], axis=1)])
    caption = "The whole state, decoded after each step. In the last row every patch is hidden."
    figure = captioned(caption, 0.9 * grid.shape[1], 0.9 * len(grid) + 0.3)
    columns = ["input", *(f"step {step}" for step in shown), "original"]
    plot.image_grid(drawable(grid, images), columns=columns, ax=figure.add_subplot()).set_aspect("auto")
    return figure


def _token_energy(terms: Mapping[str, np.ndarray], masked: np.ndarray, image: np.ndarray) -> Figure:
    maps = {name: np.atleast_2d(term)[:, 1:] for name, term in terms.items()}
    panels = {name: term.sum(0) for name, term in maps.items()}
    panels = {" + ".join(panels): sum(panels.values())} | panels
    panels |= {f"head {number}": head for number, head in enumerate(maps.get("attention", ())[:_MAX_HEADS])}
    caption = (
        "The first test image's energy after the last step, patch by patch: by term, and for each attention head "
        "with the patch as the query. Each map has its own scale."
    )
    rows = len(panels) // 4 + 1
    figure = captioned(caption, 10.4, 1.9 * rows)
    figure.set_layout_engine("none")  # solving a layout for this many colour bars takes seconds
    layout = figure.add_gridspec(rows, 4, left=0, right=0.91, bottom=0.02, top=1 - 0.14 / rows, wspace=0.6, hspace=0.2)
    plot.image_grid(masked[None, None], ax=figure.add_subplot(layout[0])).set_title("input", fontsize="medium")
    for place, (name, values) in enumerate(panels.items(), 1):
        plot.patch_map(image, values, ax=figure.add_subplot(layout[place])).set_title(name, fontsize="medium")
    return figure


def _memories(patches: Float[np.ndarray, "M p p C"]) -> Figure:
    rows, columns = _MEMORY_GRID
    strongest = patches[np.argsort(-(patches**2).sum((1, 2, 3)))[: rows * columns]]
    scaled = 0.5 + strongest / (2 * np.abs(strongest).max((1, 2, 3), keepdims=True) + 1e-30)
    if scaled.shape[-1] not in (1, 3):
        scaled = scaled.reshape(len(scaled), -1, 1, 1).repeat(scaled[0].size, 2)
    blanks = np.ones((-len(scaled) % columns, *scaled.shape[1:]))
    grid = np.concatenate([scaled, blanks]).reshape(-1, columns, *scaled.shape[1:])
    caption = (
        f"The {len(scaled)} strongest of {len(patches)} memories, decoded to patches. Each is scaled alone; grey is 0."
    )
    figure = captioned(caption, 9, 9 * len(grid) / columns + 0.1)
    plot.image_grid(grid, ax=figure.add_subplot())
    return figure
