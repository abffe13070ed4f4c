import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from flax import nnx

import energy_models as em
from energy_models.data import Graph, pack_graphs
from energy_models.data.graphs import packing
from energy_models.nn import ETBlock, GraphBlock, GraphET


def random_graph(rng, count):
    return Graph.from_edges(rng.normal(size=(count, 3)), *rng.integers(0, count, (2, 2 * count)), rng.random(2 * count))


def model_of(step=0.3, **options):
    rngs = nnx.Rngs(0)
    blocks = [GraphBlock(ETBlock(8, 2, steps=3, step=step, rngs=rngs), mixing=True) for _ in range(2)]
    model = GraphET(3, 2, blocks, **options, rngs=rngs)
    model.decoder.kernel[...] = jax.random.normal(rngs(), (8, 2), jnp.float32)
    if model.kernel is not None:
        model.kernel[...] = jax.random.normal(rngs(), model.kernel.shape, jnp.float32) / 8
    return model


@jax.jit
def outputs(model, graphs):
    runs = model.descend(graphs)
    return model.decode(runs[-1].state, graphs), jnp.stack([run.energy for run in runs], 1), runs[0].step_sizes


@pytest.mark.slow
def test_the_authors_model(reference, assert_close, float64):
    r, rngs = reference("et_graph"), nnx.Rngs(0)
    blocks = []
    for s in range(2):
        block = ETBlock(12, 3, 5, 24, steps=3, learn_beta=True, param_dtype=jnp.float64, rngs=rngs)
        blocks.append(GraphBlock(block, mixing=True))
        given = {"wq": r["wq"], "wk": r["wk"], "memories": r["xi"], "delta": r["delta"]}
        for name, values in {**given, "log_beta": np.log(r["beta"]), "log_gamma": np.log(r["gamma"])}.items():
            getattr(block, name)[...] = jnp.asarray(values[s])
        blocks[-1].mixing[...] = jnp.asarray(r["head_mix"][s])
    model = GraphET(5, 3, blocks, positions=4, weighting="3x3", rngs=rngs)
    for layer, name in ((model.encoder, "enc"), (model.position_map, "pos"), (model.decoder, "dec")):
        layer.kernel[...], layer.bias[...] = jnp.asarray(r[f"w_{name}"]), jnp.asarray(r[f"b_{name}"])
    model.cls_token[...], model.kernel[...] = jnp.asarray(r["cls"]), jnp.asarray(r["conv"])
    model.edge_map.kernel[...], model.edge_map.bias[...] = jnp.asarray(r["w_adj"][None]), jnp.zeros(3)

    receivers, senders = np.nonzero(r["adjacency"])
    graphs = pack_graphs([Graph(r["features"], senders, receivers, np.zeros((len(senders), 0)))], positions=4)
    signs = np.sign((graphs["positions"] * r["pos"]).sum(0))
    assert_close(graphs["positions"] * signs, r["pos"])
    graphs["positions"] *= signs

    x0, runs = model.embed(graphs), jax.jit(GraphET.descend)(model, graphs)
    weights = np.zeros_like(r["edge_weights_sparse"])
    weights[graphs["receivers"], graphs["senders"]] = model.edges(x0, graphs)["weights"]
    assert_close(x0, r["x0"])
    assert_close(weights, r["edge_weights_sparse"])
    assert_close(np.stack([run.energy[0, :-1] for run in runs]), r["energies_sparse"])
    assert_close(runs[-1].state, r["x_final_sparse"])
    assert_close(model.decode(runs[-1].state, graphs)[0], r["logits_sparse"])


@pytest.mark.slow
@pytest.mark.parametrize(("step", "weighting"), [(0.3, "3x3"), (em.Backtracking(30.0), "none")])
def test_a_graph_is_the_same_alone_padded_or_packed(rng, assert_close, float64, step, weighting):
    model = jax.tree.map(lambda weights: weights.astype(float), model_of(step, weighting=weighting))
    pair = Graph.from_edges(rng.normal(size=(2, 3)), [0], [1], [0.5])  # fewer nodes than its 15 positions
    graphs, room = [random_graph(rng, 9), pair, random_graph(rng, 5)], {"nodes": 32, "edges": 160, "slots": 4}
    packed = outputs(model, pack_graphs(graphs, **room))
    for index, graph in enumerate(graphs):
        padded = outputs(model, pack_graphs([graph], **room))
        assert_close([part[index] for part in packed], [part[0] for part in padded])
    assert_close([part[1] for part in packed], [part[0] for part in outputs(model, pack_graphs([pair]))])
    assert (packed[1][3] == 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(("weighting", "same"), [("none", True), ("1x1", True), ("3x3", False)])
def test_only_the_authors_weighting_depends_on_the_order_of_the_nodes(rng, weighting, same):
    graph, order = random_graph(rng, 10), rng.permutation(10)
    place = np.argsort(order)
    renumbered = Graph.from_edges(graph.nodes[order], place[graph.senders], place[graph.receivers], graph.edges)
    model = model_of(positions=3, weighting=weighting)
    first, second = (outputs(model, pack_graphs([one], positions=3))[0] for one in (graph, renumbered))
    assert np.allclose(first, second, atol=1e-3) == same


def test_sparse_positions_and_walks_equal_dense_ones(rng, monkeypatch):
    graph = packing.with_cls(random_graph(rng, 90), 0)
    inputs = (graph["senders"], graph["receivers"], 91, 5)
    dense = packing.laplacian_positions(*inputs), packing.random_walk_encoding(*inputs)
    adjacency = scipy.sparse.csr_array((np.ones(len(inputs[0])), inputs[:2])).toarray()
    walk = adjacency / adjacency.sum(1, keepdims=True)
    np.testing.assert_allclose(dense[1].T, [np.diag(np.linalg.matrix_power(walk, n)) for n in range(2, 7)], atol=1e-12)
    monkeypatch.setattr(packing, "_LARGEST_DENSE", 10)
    np.testing.assert_allclose(packing.laplacian_positions(*inputs), dense[0], atol=1e-8)
    np.testing.assert_allclose(packing.random_walk_encoding(*inputs), dense[1], atol=1e-12)


def test_positions_are_repeatable_where_eigenvalues_repeat():
    star = Graph.from_edges(450, np.zeros(449, int), np.arange(1, 450))
    np.testing.assert_array_equal(*(packing.with_cls(star, 4)["positions"] for _ in range(2)))


def test_a_block_whose_options_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match="key_term=False"):
        GraphBlock(ETBlock(8, key_term=False, rngs=nnx.Rngs(0)))


@pytest.mark.slow
def test_the_largest_graph_of_dd_is_used_whole(real_data):
    source = em.data.open_graphs(real_data / "tu/DD.zip").splits["train"]
    graph = source[int(source.node_counts.argmax())]
    graphs = pack_graphs([Graph(graph.nodes[:, :3], graph.senders, graph.receivers, graph.edges)])
    assert graphs["node_mask"].sum() == 5749
    np.testing.assert_allclose(graphs["positions"].T @ graphs["positions"], np.eye(15), atol=1e-4)
    model = model_of()
    reach = jax.jit(jax.grad(lambda nodes: model({**graphs, "nodes": nodes})[0, 0]))(graphs["nodes"])
    assert (np.abs(reach[1:]).sum(1) > 0).all()


def test_a_run_needs_few_shapes_and_each_holds_its_graphs(rng):
    sizes = np.round(rng.lognormal(3, 0.9, (2000, 1)) * [1, 5]) + 1
    batches = [rng.choice(sizes, (10, 32)).sum(1) for _ in range(500)]
    shapes = [packing.shape_for(batch, 32, sizes.mean(0), sizes.std(0)) for batch in batches]
    assert all((batch <= shape).all() for batch, shape in zip(batches, shapes, strict=True))
    assert len(set(map(tuple, shapes))) <= 3
    with pytest.raises(em.InputError, match="need nodes=10"):
        pack_graphs([random_graph(rng, 9)], nodes=9)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"step": em.Backtracking(0.5)}, {"attention": "distance"}], ids=str)
def test_a_nan_stays_in_its_own_packed_graph_or_padding(rng, options):
    block = em.nn.GraphBlock(em.nn.ETBlock(8, 2, steps=2, **options, rngs=nnx.Rngs(0)))
    senders, receivers = np.array([[0, 1, 3, 4, 3, 0], [1, 0, 4, 3, 0, 3]])  # the last two are padding
    edges = {"edge_mask": np.arange(6) < 4, "valid": np.arange(5) != 2, "groups": em.Groups(np.arange(5) // 3, 2)}
    descend, x = jax.jit(lambda x: block.descend(x, senders, receivers, **edges)), rng.normal(size=(5, 8))
    clean, spoiled = descend(x), descend(np.where(np.isin(np.arange(5), (2, 3))[:, None], np.nan, x))
    np.testing.assert_array_equal(spoiled.state[:2], clean.state[:2])
    assert spoiled.status.tolist() == [clean.status[0], em.Status.NON_FINITE]
