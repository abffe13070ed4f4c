"""XLA's own GPU compiler takes our programs, for three GPUs. Nothing is run.

`make test-slow` takes the sample below, and `make test-gpus` every program for every GPU.
"""

import functools
import os

import jax
import jax.numpy as jnp
import optax
import pytest

import energy_models as em
from benchmarks import forms, gpu_programs
from benchmarks.gpu_compiler import FOLDER, GPUS, compile_for, tracing_for
from energy_models.data import take
from energy_models.data.in_memory import as_dataset
from energy_models.kernels import pallas
from energy_models.training.devices import Devices
from energy_models.training.loop import Trainer
from energy_models.training.models import Models
from energy_models.training.step import train_step

pytestmark = pytest.mark.slow
RULES = {
    "default": None,
    "fixed": 0.1,
    "backtracking": em.Backtracking(),
    "accelerated": em.Accelerated(),
    "lbfgs": em.LBFGS(),
    "langevin": em.Langevin(0.1),
    "adjusted-langevin": em.AdjustedLangevin(0.1),
    "adam": optax.adam(0.1),
}
METHODS = {
    "restarts": em.Restarts(0.3),
    "basin-hopping": em.BasinHopping(),
    "parallel-tempering": em.ParallelTempering(),
    "douglas-rachford": em.DouglasRachford(),
}
KERNELS = ("dense", "blockwise", "fused", "pallas", "pairwise")
SAMPLE = {
    ("H100", "pallas"),
    ("H100", "lbfgs"),
    ("A100", "blockwise"),
    ("A100", "douglas-rachford"),
    ("A100", "pairwise"),
    ("T4", "demo"),
    ("T4", "fused"),
    ("T4", "pallas"),
}


@pytest.fixture(autouse=True)
def _compiler():
    if not FOLDER.exists():
        if os.environ.get("ENERGY_MODELS_REQUIRE_GPU_COMPILER"):
            pytest.fail("the GPU compiler is not installed")
        pytest.skip("needs `make gpu-compiler`, on Linux")


def shapes(*sizes):
    return [jax.ShapeDtypeStruct(size, jnp.float32) for size in sizes]


def hopfield(x, patterns):
    return em.energies.modern_hopfield(x, patterns, 2.0)


def descent(rule):
    def run(x, patterns):
        options = {} if rule is None else {"step": rule}
        if isinstance(rule, em.Langevin | em.AdjustedLangevin):
            options["key"] = jax.random.key(0)
        found = em.descend(hopfield, x, args=(patterns,), steps=8, **options)
        return found.state, found.energy, found.status

    return jax.vmap(run, (0, None)), *shapes((8, 32), (64, 32))


def search(method):
    def run(x, patterns):
        options = {"method": method, "activation": em.Simplex(), "evaluations": 256, "target": 0.0}
        return em.search(hopfield, x, jax.random.key(0), args=(patterns,), **options)

    return jax.vmap(run, (0, None)), *shapes((8, 32), (64, 32))


def attention(kernel):
    """A descent, and the gradient through it, which holds the kernel's second derivative."""

    def energy(g, w):
        g, w = g.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
        if kernel == "pairwise":
            return em.energies.pairwise(em.energies.distance_score, g @ w[0, 0], g @ w[1, 0])
        return em.energies.attention(g, *w, 0.125, implementation=kernel)

    def states(w, x):
        return jax.vmap(lambda x: em.descend(energy, x, args=(w,), steps=2, step=0.1).state)(x).sum()

    # JAX gives cuDNN only an even number of tokens. That library is not part of the compiler, and needs a GPU.
    return lambda w, x: (states(w, x), jax.grad(states)(w, x)), *shapes((2, 2, 128, 64), (2, 4097, 128))


def demo(gpu):
    task = em.tasks.ETImages()
    data = as_dataset(task.open_data())
    folds = task.split(data)
    with tracing_for(gpu):
        models, optimizer = Models(task, task.describe(data, folds[0]), 1), task.optimizer.build(task.steps)
        state = Trainer(models, folds, optimizer, Devices()).shapes.train
    batch = jax.tree.map(lambda rows: rows[None], take(folds[0].train, range(task.batch_size)))
    return functools.partial(train_step, models, optimizer), state, batch


def program(gpu, name):
    if name == "demo":
        return demo(gpu)
    return descent(RULES[name]) if name in RULES else search(METHODS[name]) if name in METHODS else attention(name)


EVERYTHING = [(gpu, name) for gpu in GPUS for name in (*RULES, *METHODS, *KERNELS, "demo")]


@pytest.mark.parametrize(("gpu", "name"), EVERYTHING if os.environ.get("ENERGY_MODELS_EXHAUSTIVE") else sorted(SAMPLE))
def test_compiles_without_a_transfer_to_the_host(gpu, name):
    if (gpu, name) == ("T4", "pallas"):
        with pytest.raises(ValueError, match=r"compute capability 8\.0 or higher, and this one has 7\.5"):
            compile_for(GPUS[gpu], *attention(name))
        return
    compiled = compile_pallas(gpu) if name == "pallas" else compile_for(GPUS[gpu], *program(GPUS[gpu], name))
    counts = gpu_programs.count(compiled)
    assert counts.fusions > 0
    assert counts.transfers == 0
    assert ("xla.gpu.triton" in compiled.as_text()) == (name == "pallas")


def compile_pallas(gpu):
    if jax.__version_info__ > (0, 10, 2):
        pytest.skip(f"jax {jax.__version__} lowers a Triton kernel only where there is a GPU")
    return compile_for(GPUS[gpu], *attention("pallas"))


def test_a_gradient_that_scatters_compiles_with_the_flag_for_determinism():
    def gradient(x):
        return jax.grad(lambda x: jnp.sum(x[jnp.arange(256) ** 2 % 64] ** 2))(x)

    compiled = functools.partial(compile_for, GPUS["T4"], gradient, *shapes((64, 8)))
    assert compiled().as_text() != compiled(xla_gpu_deterministic_ops=True).as_text()


def test_a_kernel_that_needs_too_much_shared_memory_is_caught(monkeypatch):
    """Such a kernel runs in the interpreter and lowers, so only the compiler can find the fault."""
    triton = pytest.importorskip("jax.experimental.pallas.triton")
    parameters = triton.CompilerParams(num_stages=24)

    def with_many_stages(fn, starts):
        options = {"compiler_params": parameters}
        return {"cuda": functools.partial(pallas._call, fn, starts, pallas.GPU_TILING, False, options)}

    monkeypatch.setattr(pallas, "_on_a_gpu", with_many_stages)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"[Ss]hared memory"):
        compile_pallas("A100")


def test_the_papers_training_step_on_an_h100_needs_under_a_quarter_of_the_plain_memory_and_never_waits():
    ours, plain = (
        gpu_programs.count(gpu_programs.training_step(GPUS["H100"], form))
        for form in (forms.default, gpu_programs.scanned)
    )
    assert ours.temporary_bytes < plain.temporary_bytes / 4
    assert (ours.conditionals, ours.open_loops, ours.transfers) == (0, 0, 0)


def test_a_conditional_and_an_open_loop_would_be_counted():
    def stalls(x):
        x = jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ x, x)
        return jax.lax.cond(x.sum() > 10, lambda x: x @ x, jnp.sin, x)

    counts = gpu_programs.count(compile_for(GPUS["T4"], stalls, *shapes((64, 64))))
    assert (counts.conditionals, counts.open_loops) == (1, 1)
