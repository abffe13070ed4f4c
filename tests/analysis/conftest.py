import jax
import pytest


@pytest.fixture(scope="module")
def quick_compilation():
    """For programs so small that optimising them takes longer than running them."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
