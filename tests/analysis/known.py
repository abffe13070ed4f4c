"""Energies whose minima, saddles and curvatures are known."""

import jax.numpy as jnp
import numpy as np
from scipy import linalg, optimize

import energy_models as em

# Müller and Brown's surface: its minima from the deepest, and the saddles between them.
MINIMA = np.array([[-0.558, 1.442], [0.623, 0.028], [-0.050, 0.467]])
MINIMUM_ENERGIES = np.array([-146.700, -108.167, -80.768])
SADDLES = np.array([[-0.822, 0.624], [0.212, 0.293]])
SADDLE_ENERGIES = np.array([-40.665, -72.249])

PATTERNS = linalg.hadamard(8)[1:3].astype(np.float32)
BETA = 0.5


def muller_brown(g, xp=jnp):
    x, y = g[0] - np.array([1, 0, -0.5, -1]), g[1] - np.array([0, 0.5, 1.5, 1])
    a, b, c = np.array([[-1, -1, -6.5, 0.7], [0, 0, 11, 0.6], [-10, -10, -6.5, 0.7]])
    return xp.sum(np.array([-200, -100, -170, 15]) * xp.exp(a * x**2 + b * x * y + c * y**2))


def double_well(g, height=1.0):
    """Minima at (±1, 0) with curvatures 8 · height and 2; the saddle at 0 has −4 · height and 2."""
    return {"wells": height * (g[0] ** 2 - 1) ** 2, "trough": g[1] ** 2}


def hopfield(g, beta=BETA):
    return em.energies.modern_hopfield(g, PATTERNS, beta)


def hopfield_answers():
    """Two orthogonal patterns in D = 8. The states (ξ₀ + ξ₁)/2 + m (ξ₀ − ξ₁)/2 rest where m = tanh(βDm/2)."""
    gain = BETA * 8 / 2
    m = optimize.brentq(lambda m: m - np.tanh(gain * m), 0.1, 1)
    minima = PATTERNS.mean(0) + np.outer([m, -m], PATTERNS[0] - PATTERNS[1]) / 2
    return {"minima": minima, "lowest": 1 - gain * (1 - m**2), "barrier": np.log(np.cosh(gain * m)) / BETA - 2 * m**2}
