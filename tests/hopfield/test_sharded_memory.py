"""A sharded store gives what one device does. Devices are simulated, which takes a new process."""

import functools
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy.spatial.distance import pdist

import energy_models as em
from energy_models.hopfield import Memory


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["Explicit", pytest.param("Auto", marks=pytest.mark.slow)])
def test_a_sharded_store_stays_sharded_and_recalls_the_same(axes):
    done = subprocess.run([sys.executable, __file__, axes], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["compared"]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_platforms", "cpu")
    patterns, queries = np.split(np.random.default_rng(0).normal(size=(48, 6)).astype(np.float32), [43])
    mesh = jax.make_mesh((4,), ("store",), (getattr(AxisType, sys.argv[1]),))
    sharded = jax.device_put(patterns[:40], NamedSharding(mesh, PartitionSpec("store")))
    memory = Memory(sharded, np.arange(40)).add(patterns[40:], [40, 41, 42]).remove([0, 17])
    kept, known = np.delete(np.arange(43), [0, 17]), np.arange(6) < 4
    np.testing.assert_allclose(memory.beta, 2 * np.log(41 * 2**24) / pdist(patterns[kept]).min() ** 2, rtol=1e-5)
    assert [shard.data.shape for shard in memory.patterns.addressable_shards] == [(memory.capacity // 4, 6)] * 4
    assert memory.attractors().stable.tolist() == kept.tolist()

    expected = Memory(patterns[kept], kept, 2.0).recall(queries, known=known)
    with jax.set_mesh(mesh):
        inputs = (memory.replace(beta=2.0), jax.numpy.asarray(queries))
        program = jax.jit(lambda memory, queries: memory.recall(queries, known=known)).lower(*inputs).compile()
        found = program(*inputs)
    assert "all-reduce" in program.as_text()
    assert not re.search(rf"f32\[({memory.capacity}|4,{memory.capacity // 4}),6\]\S* all-gather", program.as_text())
    np.testing.assert_allclose(found.state, expected.state, atol=1e-3)
    np.testing.assert_allclose(found.weights, expected.weights, atol=1e-3)
    np.testing.assert_array_equal([found.index, found.value], [expected.value] * 2)

    with jax.set_mesh(mesh):  # traced only: sharded queries must pass the rules for explicit axes
        calls = [Memory(patterns[kept], kept, 2.0).recall]
        for store in (patterns, patterns.repeat(100, 0)):
            calls.append(functools.partial(em.retrieve, store, beta=1.0, similarity="distance"))
        for call in calls:
            assert jax.eval_shape(call, sharded).state.shape == (40, 6)
    print("compared")
