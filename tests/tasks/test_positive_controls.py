"""For each paper, a small case in which its effect must appear. They train without a run folder, which is quicker."""

import dataclasses
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import energy_models as em
from energy_models.data.in_memory import as_dataset
from energy_models.tasks import ClassifierSettings, Classify, Treat
from energy_models.tasks.treat import MaskedExamples, with_swapped_backgrounds
from energy_models.training.devices import Devices
from energy_models.training.loop import Trainer
from energy_models.training.models import Models
from energy_models.training.task import Fold

TRAIN = Path(__file__).parents[2] / "train"


def trainer_of(task, fold=None, facts=None):
    fold = fold or task.split(as_dataset(task.open_data()))[0]
    return Trainer(Models(task, facts or {}, 1), [fold], task.build_optimizer(), Devices())


def finish(trainer, first=None):
    """The last weights and metrics."""
    for _, state, metrics in trainer.steps(trainer.start(first)):
        last = state.train.weights, metrics
    return jax.device_get(last)


@pytest.mark.slow
def test_match_to_sample_is_learned_from_clean_tokens():
    """Held-out scenes are balanced, so neither pair alone gives more than 0.5.

    Learning begins abruptly, and from some seeds not within these steps. So the claim is that one of four learns.
    """
    tokens = runpy.run_path(TRAIN / "matching_controls.py")["Tokens"]

    def accuracy(seed):
        task = tokens(steps=1500, eval_every=1500, seed=seed)
        data = task.open_data()
        (fold,) = task.split(data)
        return finish(trainer_of(task, fold, task.describe(data, fold)))[1]["validation_accuracy"]

    assert any(accuracy(seed) > 0.9 for seed in range(4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rival", "carries", "trains_its_write"),
    [(None, True, True), ("published", True, False), ("no_memory", False, False)],
)
def test_only_the_memory_carries_values_between_examples(rival, carries, trains_its_write):
    """Whether training then makes use of that depends on the seed, as the results page shows."""
    task = runpy.run_path(TRAIN / "workspace_control.py")["Pairs"]()
    task = task.trained_baselines().get(rival, task)

    def asked(model, shown):
        model = nnx.clone(model)
        model.train()
        return model(jnp.block([[jnp.eye(2), shown], [jnp.eye(2), jnp.zeros_like(shown)]])[:, None, None])[2:]

    def change_and_slope(seed):
        model, shown = task.build({}, nnx.Rngs(jax.random.key(seed))), jnp.eye(16)
        change = asked(model, shown[:2]) - asked(model, shown[2:4])
        return abs(change).max(), abs(jax.grad(lambda shown: asked(model, shown)[0, 0])(shown[:2])).max()

    changes, slopes = jax.jit(jax.vmap(change_and_slope))(np.arange(8))
    assert (changes > 0).tolist() == [carries] * 8
    assert (slopes > 0).tolist() == [trains_its_write] * 8


@pytest.mark.parametrize(("options", "low", "high"), [({}, 5, 8), ({"write_gradient": False}, 1, 2)])
def test_the_default_write_keeps_the_slots_apart_and_the_published_one_does_not(options, low, high, rng):
    facts = {"shape": (2, 2, 1), "patch_size": 1, "classes": "ab", "question": 0, "mean": [0], "std": [1]}
    settings = ClassifierSettings(dim=8, depth=1, slots=8, slot_dim=8, write_heads=1, top_k=4, **options)
    tokens = (2 + rng.normal(size=(200, 16, 8))).astype(np.float32)

    @jax.jit
    def written():
        def write(layer, batch):
            layer(batch)
            return layer, None

        layer = settings.build(facts | {"batch": 4}, nnx.Rngs(0)).body.layers[0].workspace
        layer = jax.lax.scan(write, layer, tokens)[0]
        broadcast = layer.trace(tokens[0], write=False)
        return layer.usage(broadcast), layer.memory[...], layer.attractors, broadcast.read.state

    usage, memory, patterns, reads = jax.device_get(written())
    squares, weights = np.linalg.svdvals(memory) ** 2 / 8, np.exp(tokens[0] @ patterns.T)
    weights /= weights.sum(1, keepdims=True)
    expected = {
        "slot_rank": np.exp(-np.sum(squares * np.log(squares + 1e-30))),
        "read_entropy": -np.sum(weights * np.log(weights)) / 16,
        "read_size": np.linalg.norm(reads) / np.linalg.norm(tokens[0]),
    }
    assert usage == pytest.approx(expected, rel=1e-3)
    assert low <= expected["slot_rank"] <= high + 1e-3


def planted(rng, count, telling):
    """Four patches: one of four patterns among the noise, and three in a colour that may give it away. And masks."""
    labels, tiles = np.arange(count) % 4, np.eye(4, dtype=bool)[rng.integers(4, size=count)]
    masks = tiles.reshape(-1, 2, 2, 1).repeat(2, 1).repeat(2, 2)
    patterns = np.tile(np.eye(4).reshape(4, 2, 2, 1)[labels], (2, 2, 1)) / 4
    colours = np.array([(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0)])[labels if telling else rng.integers(4, size=count)]
    images = np.where(masks, patterns, colours[:, None, None]) + 0.02 * rng.normal(size=(count, 4, 4, 3))
    return {"image": images.astype(np.float32), "label": labels}, masks[..., 0]


@pytest.mark.slow
def test_the_default_treatment_cures_a_planted_fault_and_so_does_its_penalty_alone(rng):
    (train, masks), (held_out, _) = planted(rng, 400, telling=True), planted(rng, 200, telling=False)
    data = as_dataset({"train": train, "validation": held_out, "test": held_out})
    model = ClassifierSettings(kind="vit", patch_size=2, dim=16, heads=2, hidden=16, head="cls")
    base = Classify(model=model, steps=150, batch_size=16, optimizer=em.AdamW(learning_rate=5e-3))
    (fold,) = base.split(data)
    facts = base.describe(data, fold)
    task = dataclasses.replace(Treat.after(base, "run"), masks="masks", try_swap_alone=False)  # keep the penalty
    masked = MaskedExamples(fold.train, fold.train, lambda: dict(enumerate(masks[:40])), task.masked_share)
    alone = dataclasses.replace(task, swap_backgrounds=False, attention_weight=100)  # its best weight without a swap
    tasks = task.trained_baselines()["control"], task, alone
    trainers = [trainer_of(one, Fold(masked, fold.validation, None), facts) for one in tasks]
    start, _ = finish(trainers[0])
    control, *treated = (finish(trainer, start)[1]["validation_accuracy"] for trainer in trainers)
    assert min(treated) > control + 0.15


def test_a_swap_keeps_each_foreground_and_takes_only_masked_backgrounds():
    images = np.float32([[1, 2, 4], [10, 20, 40], [7, 8, 9]])[:, None, :, None]
    masks = np.float32([[1, 0, 0], [0, 0, 1], [1, 1, 1]])[:, None, :, None]
    swap = jax.jit(jax.vmap(lambda seed: with_swapped_backgrounds(images, masks, jax.random.key(seed))))
    rows = np.asarray(swap(np.arange(30)))[:, :, 0, :, 0]
    assert [set(map(tuple, rows[:, n].tolist())) for n in range(3)] == [
        {(1, 2, 4), (1, 20, 15)},
        {(10, 20, 40), (3, 2, 40)},
        {(7, 8, 9)},
    ]


@pytest.mark.slow
def test_a_breed_is_tied_to_its_background_in_training_only(real_data, tmp_path):
    script = runpy.run_path(TRAIN / "pet_backgrounds.py")
    script["write"](str(real_data / "images" / "oxford-iiit-pet-3breeds.tar.gz"), tmp_path)

    def greenness(tie, split):
        """Of each breed's backgrounds."""
        for breed in script["BREEDS"]:
            paths = list((tmp_path / tie / split / breed).iterdir())
            pixels = [
                np.array(Image.open(path))[~np.array(Image.open(tmp_path / "masks" / path.name))] for path in paths
            ]
            yield np.concatenate(pixels).mean(0) @ [-1, 2, -1] / 255

    gaps = {
        place: np.ptp(list(greenness(*place))) for place in [("tied", "train"), ("tied", "test"), ("untied", "train")]
    }
    assert gaps["tied", "train"] > 5 * max(gaps["tied", "test"], gaps["untied", "train"])
    assert list(greenness("tied", "test")) == pytest.approx(list(greenness("untied", "test")))
