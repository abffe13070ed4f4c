"""A grid as it resolves, and the rules that a Hopfield network has learned."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from energy_models.core.activations import Simplex
from energy_models.core.recording import Record
from energy_models.data import sudoku
from energy_models.plot.style import ALARM, axes, captioned, colour_bar
from energy_models.tasks.sudoku.models import HopfieldSudoku, SudokuModel

_PANELS = 5


def resolving(model: SudokuModel, puzzle: Int[np.ndarray, " 81"]) -> Figure:
    """One puzzle's shares at five steps of its descent, above its energy."""
    run = model.descend(jnp.asarray(puzzle), record=Record(Simplex()))
    last = max(int(run.steps_taken), 1)
    shown = np.unique([0, *np.geomspace(max(last / 16, 1), last, _PANELS - 1).round().astype(int)])
    figure = captioned(
        "A grid resolves as its energy falls. Givens are on grey. Each other cell shows its leading digit, darker as "
        "its share grows, and in red if that digit stands twice in a row, column or box.",
        12,
        4.8,
    )
    above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=(3, 2))[:, 0]
    for ax, step in zip(above.subplots(1, len(shown)), shown, strict=True):
        _draw_grid(ax, puzzle, np.asarray(run.records[step]))
        ax.set_title(f"step {step}")
    curve, energy = axes(below.subplots()), np.asarray(run.energy[: last + 1])
    curve.plot(energy - energy.min(), marker="o", markevery=list(shown), clip_on=False)
    curve.set_yscale("symlog", linthresh=1e-3)
    curve.set(xlabel="descent steps", ylabel="energy − lowest", ylim=(0, None))
    return figure


def learned_rules(model: HopfieldSudoku) -> Figure:
    """The spectrum of AᵀA, and its couplings to one cell's digit."""
    weights = np.asarray(model.matrix)
    couplings = weights @ weights.T
    figure = captioned(
        "What the network has learned. Left, the eigenvalues of AᵀA: Sudoku has 249 independent linear rules. Right, "
        "how much a 5 in the marked cell raises the energy of a 5 in each other cell.",
        9,
        3.6,
    )
    left, right = figure.subplots(1, 2, width_ratios=(5, 4))
    axes(left).semilogy(np.maximum(np.linalg.svd(weights, compute_uv=False) ** 2, 1e-8), ".", markersize=3)
    left.set(xlabel="rank", ylabel="eigenvalue")
    cell, digit = 21, 4
    fives = couplings.reshape(81, 9, 81, 9)[cell, digit, :, digit]
    fives[cell] = np.nan
    limit = np.nanmax(np.abs(fives))
    colour_bar(right, right.imshow(fives.reshape(9, 9), cmap="RdBu_r", vmin=-limit, vmax=limit), "coupling")
    right.text(cell % 9, cell // 9, "5", ha="center", va="center", weight="bold")
    _draw_lines(right)
    return figure


def _draw_grid(ax: Axes, puzzle: Int[np.ndarray, " 81"], shares: Float[np.ndarray, "81 9"]) -> None:
    digits, units = shares.argmax(1) + 1, sudoku.UNITS
    twice = np.zeros(81, bool)
    twice[units[(digits[units][:, :, None] == digits[units][:, None]).sum(-1) > 1]] = True
    ax.imshow((puzzle > 0).reshape(9, 9), cmap="Greys", vmin=0, vmax=5)
    for cell, lead in enumerate(np.clip(np.nan_to_num(9 * shares.max(1) - 1) / 8, 0, 1)):
        colour = "black" if puzzle[cell] else ALARM if twice[cell] else "C0"
        ax.text(cell % 9, cell // 9, str(digits[cell]), ha="center", va="center", color=colour, alpha=lead**0.75)
    _draw_lines(ax)


def _draw_lines(ax: Axes) -> None:
    for draw in (ax.hlines, ax.vlines):
        draw(np.arange(1, 9) - 0.5, -0.5, 8.5, "black", linewidth=[0.2, 0.2, 1.0])
    ax.set(xticks=[], yticks=[])
