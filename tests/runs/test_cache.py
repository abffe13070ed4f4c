"""The command line's cache of compiled programs."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax
from energy_models.training.devices import start_jax
start_jax()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1.0)
print(jax.config.values["jax_compilation_cache_max_size"])
"""


@pytest.fixture
def compile_once(tmp_path):
    def run(**variables):
        inherited = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
        variables = {**inherited, "XDG_CACHE_HOME": str(tmp_path), **variables}
        done = subprocess.run(
            [sys.executable, "-W", "error::UserWarning", "-c", PROGRAM], env=variables, stdout=subprocess.PIPE
        )
        assert done.returncode == 0
        return int(done.stdout)

    return run


@pytest.mark.slow
def test_it_is_bounded_and_what_an_earlier_release_left_goes_first(compile_once, tmp_path):
    (old := tmp_path / "energy-models/old-cache").parent.mkdir()
    old.write_bytes(bytes(10**6))
    assert compile_once(JAX_COMPILATION_CACHE_MAX_SIZE=str(10**6)) == 10**6
    assert not old.exists()
    assert list(old.parent.glob("jit_*-cache"))
    assert compile_once() == 2**30


@pytest.mark.slow
def test_it_can_be_turned_off(compile_once, tmp_path):
    compile_once(JAX_ENABLE_COMPILATION_CACHE="false")
    assert not list(tmp_path.iterdir())
