"""What a node's place in its graph says about it."""

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jaxtyping import Float, Int

_LARGEST_DENSE = 400


def laplacian_positions(
    senders: Int[np.ndarray, " E"], receivers: Int[np.ndarray, " E"], nodes: int, count: int
) -> Float[np.ndarray, "nodes count"]:
    """Unit eigenvectors 1 to `count` of I − Δ^(−1/2) A Δ^(−1/2), by rising eigenvalue; zeros where there are too few.

    Every node needs an edge. Each vector's sign makes its cubes sum to a positive number, which
    does not depend on the order of the nodes unless the graph is symmetric.
    """
    positions = np.zeros((nodes, count))
    if not count:
        return positions
    scale = np.bincount(receivers, minlength=nodes) ** -0.5
    adjacency = scipy.sparse.csr_array((scale[receivers] * scale[senders], (receivers, senders)), (nodes, nodes))
    if nodes <= max(_LARGEST_DENSE, 4 * count):
        values, vectors = np.linalg.eigh(adjacency.toarray())
    else:
        values, vectors = scipy.sparse.linalg.eigsh(adjacency, count + 1, which="LA", ncv=4 * count + 4, rng=0)
    vectors = vectors[:, np.argsort(-values)[1 : count + 1]]
    positions[:, : vectors.shape[1]] = np.where((vectors**3).sum(0) < 0, -vectors, vectors)
    return positions


def return_chances(
    senders: Int[np.ndarray, " E"], receivers: Int[np.ndarray, " E"], nodes: int, count: int
) -> Float[np.ndarray, "nodes count"]:
    """The chance that a random walk from each node is back after 2, 3, ..., `count` + 1 steps, which reveals rings."""
    scale = np.maximum(np.bincount(receivers, minlength=nodes), 1) ** -0.5
    walk = scipy.sparse.csr_array((scale[receivers] * scale[senders], (receivers, senders)), (nodes, nodes))
    # This matrix is symmetric and has the walk's diagonal, so half of the powers are enough.
    powers = [walk.toarray() if nodes <= _LARGEST_DENSE else walk]
    while 2 * len(powers) < count + 1:
        powers.append(powers[-1] @ powers[0])
    chances = [(powers[steps // 2 - 1] * powers[(steps - 1) // 2]).sum(1) for steps in range(2, count + 2)]
    return np.reshape(chances, (count, nodes)).T
