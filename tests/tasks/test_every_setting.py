"""No setting of a built-in task is ignored: a change to it changes the run, or is refused.

Nothing is trained. Runs are compared by their traced programs, their data and what they report. The tests try a
seeded sample of each task's settings. `make test-settings` tries them all, with every kind of model.
"""

import dataclasses
import functools
import os
import random
import re
import types
import typing

import jax
import numpy as np
import pytest
from flax import nnx

import energy_models as em
from energy_models import tasks
from energy_models.cli.flags import configure
from energy_models.data.in_memory import as_dataset
from energy_models.tasks.lookup import find_task
from energy_models.tasks.models.classifiers import Ablation
from energy_models.training.audit import require_trainable
from energy_models.training.device_batches import Feeder
from energy_models.training.devices import Devices
from energy_models.training.settings import flatten, override
from energy_models.training.task import study_of
from energy_models.training.unused_settings import require_all_used, used_by_baselines, without_unused

SPEED_OR_LOGGING = {"accumulate", "checkpoint_every", "eval_every", "model_shards", "tensorboard", "workers"}
SPEED_OR_LOGGING |= {"model.implementation", "model.recompute"}
# tests/runs shows their effects, which need a stored run or several steps
TRAINED_IN_RUNS = {"start_from", "early_stopping.patience", "weight_average.decay"}
# It needs unfamiliar images or a figure: see test_et_density.py
READ_AFTER_TRAINING = {"novelty_level"}
SMALLER = {"model.blocks": 1, "model.depth": 1, "folds": 3, "eval_examples": 8, "batch_size": 4, "scenes": 64}
SMALLER |= {"generated": 120}
SMALLER |= {"validation_examples": 2, "completed_examples": 2, "completion_samples": 2}
EXHAUSTIVE = bool(os.environ.get("ENERGY_MODELS_EXHAUSTIVE"))
SAMPLE = 3
FORMER = "--model.dim 128 --model.heads 8 --optimizer.muon 0 --optimizer.learning-rate 6e-3 --augment none"
FURTHER = {
    "et-images": [{"model.heads": 0}, {"model.memories": 0}, {"model.global_memories": 0}],
    "et-text": [{"masked": True}, {"masked": True, "model.kind": "transformer"}],
    "classify": [{"model.ablation": name} for name in typing.get_args(Ablation)[1:]],
    "sort": [{"model.symbols": "relative"}, {"model.architecture": "d"}, {"model.steps": 2}],
}


def changed(task, changes):
    table = {}
    for name, value in changes.items():
        *groups, last = name.split(".")
        functools.reduce(lambda inner, group: inner.setdefault(group, {}), groups, table)[last] = value
    return override(task, table)


def hint_of(task, name):
    *groups, last = name.split(".")
    return typing.get_type_hints(type(functools.reduce(getattr, groups, task)))[last]


def other_values(hint, value):
    """Values to try in turn, until one is not refused."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return other_values(options[0], None if value == "None" else value)
    if origin is typing.Literal:
        return [option for option in reversed(options) if option != value]
    if origin is tuple:
        return [value[:-1]] * bool(value) + [[*value, entry] for entry in other_values(options[0], None)]
    if hint is bool:
        return [not value]
    if hint in (int, float) and value:
        return [2 * value, value + 1] if hint is int else [value / 2]
    # No setting that is left out means 0.375, as one may mean a step of 0.5.
    return {int: [2, 3, 16], float: [0.375], str: ["other"]}[hint]


def program(fn, *inputs):
    traced = jax.make_jaxpr(fn)(*inputs)
    return re.sub(r"0x[0-9a-f]+", "", str(traced)), contents(traced.consts)


def contents(tree):
    def plain(leaf):
        return (
            jax.random.key_data(leaf)
            if jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key)
            else leaf
        )

    return [np.asarray(plain(leaf)).tobytes() for leaf in jax.tree.leaves(tree)]


class Planned:
    """The parts of a run, each computed on first use. `like` lends its data."""

    def __init__(self, task, like=None):
        self.task, self.like = task, like

    @functools.cached_property
    def prepared(self):
        if self.like:
            return self.like.prepared
        data = as_dataset(self.task.open_data())
        folds = self.task.split(data)
        require_trainable(self.task, folds[0])
        facts = self.task.describe(data, folds[0])
        batch = Feeder(self.task, facts, Devices()).training([folds[0].train])(0)
        return folds, facts, jax.tree.map(lambda values: np.asarray(values)[0], batch)

    @functools.cached_property
    def build(self):
        facts = self.prepared[1]
        return lambda: self.task.build(facts, nnx.Rngs(0))

    @functools.cached_property
    def model(self):
        return nnx.eval_shape(self.build)

    @functools.cached_property
    def plan(self):
        optimizer = self.task.build_optimizer()
        params = {"weights": np.ones((2, 2), np.float32), "wq": np.ones((2, 2, 2), np.float32)}
        update = program(lambda params: optimizer.update(params, optimizer.init(params), params), params)
        return update, self.task.candidates(), list(self.task.trained_baselines())

    @functools.cached_property
    def shapes(self):
        return [leaf.shape for leaf in jax.tree.leaves(self.model)]

    @functools.cached_property
    def data(self):
        folds, facts, batch = self.prepared
        sizes = [(len(fold.train), len(fold.validation), len(fold.test), list(fold.others)) for fold in folds]
        return sizes, facts, contents(batch), contents([fold.inputs for fold in folds])

    @functools.cached_property
    def loss(self):
        return program(self.task.loss, self.model, self.prepared[2], jax.random.key(0))

    @functools.cached_property
    def first_weights(self):
        return program(self.build)

    @functools.cached_property
    def fitted(self):
        folds, facts, _ = self.prepared
        return contents(self.task.initial_model(facts, folds[0], None))

    @functools.cached_property
    def test_batch(self):
        folds, facts, _ = self.prepared
        batch, places = Feeder(self.task, facts, Devices()).scoring([folds[0].test])(0)
        return jax.tree.map(lambda values: np.asarray(values)[0], batch), jax.random.split(
            jax.random.key(0), places.shape[1:]
        )

    @functools.cached_property
    def score(self):
        model = nnx.clone(self.model)
        model.eval()
        return program(self.task.score, model, *self.test_batch)

    @functools.cached_property
    def solver(self):
        """How `solve` would answer with the trained model."""
        return getattr(self.model, "solver", None)

    @functools.cached_property
    def trained_baselines(self):
        return [Planned(task, self).loss for task in used_by_baselines(self.task).values()]

    @functools.cached_property
    def baselines(self):
        folds, facts, _ = self.prepared
        few = dataclasses.replace(folds[0], train=em.data.Subset(folds[0].train, np.arange(50)))
        return self.task.baselines(few if "shape" in facts else folds[0], facts)

    @functools.cached_property
    def study(self):
        model = jax.jit(self.build)()
        model.eval()
        folds = self.prepared[0]
        return repr(study_of(self.task, [model] * len(folds), folds).numbers)


def has_effect(base, task, name):
    """The cheapest evidence comes first."""
    borrowing, own = Planned(task, base), Planned(task)
    stages = [(own, "plan"), *[(borrowing, "shapes"), (borrowing, "loss")] * name.startswith("model.")]
    parts = ("data", "loss", "first_weights", "score", "fitted", "trained_baselines", "baselines", "study")
    stages += [(own, part) for part in (*parts, *["solver"] * (name == "search"))]
    return any(getattr(run, part) != getattr(base, part) for run, part in stages)


def ignored_settings(task, names):
    base, ignored = Planned(task), []
    if EXHAUSTIVE:  # or every change would seem to have an effect
        assert not has_effect(base, task, "model.")
    for name in sorted(set(names) - SPEED_OR_LOGGING - TRAINED_IN_RUNS - READ_AFTER_TRAINING):
        *groups, last = name.split(".")
        default = getattr(type(functools.reduce(getattr, groups, task)), last, None)
        for value in other_values(hint_of(task, name), flatten(task)[name]):
            try:
                require_all_used(other := changed(task, {name: value}))
                if (value == default or value == flatten(type(task)())[name]) and name in other.unused_settings():
                    continue  # a default cannot be told from a setting that was left out
                if name == "search" and value == task.solver.search:
                    continue  # it is what leaving the setting out means
                ignored += [] if has_effect(base, other, name) else [f"{name} = {value}"]
                break
            except em.InputError:
                continue
    return ignored


def variants():
    for name in tasks.BUILT_IN:
        yield pytest.param(name, {}, id=name)
        if EXHAUSTIVE and "model.kind" in (values := flatten(task := find_task(name))):
            kinds = [{"model.kind": kind} for kind in other_values(hint_of(task, "model.kind"), values["model.kind"])]
            for changes in (*kinds, *FURTHER.get(name, ())):
                yield pytest.param(name, changes, id="-".join(map(str, [name, *changes.values()])))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "changes"), list(variants()))
def test_each_setting_changes_the_run_or_is_refused(name, changes, monkeypatch):
    monkeypatch.setattr("energy_models.tasks.models.card_reader.card_vectors", lambda: np.eye(81, 64))
    task = find_task(name)
    if changes == {"model.kind": "relations"} and name == "order":
        pytest.skip("that kind is for set")
    smaller = {key: value for key, value in SMALLER.items() if flatten(task).get(key, 1) != 1}
    if name == "rmts":  # its auxiliary losses need four layers of self-attention
        smaller |= {"pipeline": 0.0, "disentangle": 0.0} if changes else {"model.depth": task.model.depth}
    task = changed(task, smaller | changes)
    # Other kinds are tried without baselines, which would hide what the model itself ignores.
    task = without_unused(changed(task, {"against": ()}) if changes and "against" in flatten(task) else task)
    names = [key for key in flatten(task) if not changes or key.startswith("model.") or key == "hidden_share"]
    if not EXHAUSTIVE:
        names = random.Random(name).sample(names, SAMPLE)
    assert ignored_settings(task, names) == []


def test_an_ignored_setting_would_be_noticed():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Careless(tasks.Order):
        def unused_settings(self):
            return {}

    task = changed(Careless(), {"model.kind": "mlp", "against": ()})
    assert ignored_settings(task, ["model.hidden", "model.symmetric"]) == ["model.symmetric = True"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("et-text --masked --model.blocks 4", "model.blocks has no effect with masked"),
        ("et-text --masked --model.rounds 2", "model.rounds has no effect with masked"),
        ("et-images --model.kind vit --model.steps 2", "model.steps has no effect .* model.depth"),
        ("classify --model.kind vit --model.slots 2", "model.slots has no effect with model.kind vit"),
        ("classify --model.kind et --model.depth 3 --against ait", "model.depth has no effect"),
        ("et-graphs --model.kind gin --accumulate 2", "batch norms"),
        ("treat --penalty units --attention-weight 2", "attention_weight has no effect"),
    ],
)
def test_fit_refuses_before_anything_is_written(command, message, tmp_path):
    name, *flags = command.split()
    with pytest.raises(em.InputError, match=message):
        em.fit(configure(name, None, flags), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_setting_that_only_a_baseline_uses_is_taken_and_reaches_only_that_one():
    task = changed(tasks.Classify(), {"model.kind": "vit", "model.slots": 3, "against": ("ait", "et")})
    require_all_used(task)
    assert {name: one.model.slots for name, one in used_by_baselines(task).items()} == {"ait": 3, "et": 16}


def test_a_size_that_data_from_python_does_not_have_is_refused(tmp_path):
    with pytest.raises(em.InputError, match="image_size and channels apply"):
        em.fit(
            tasks.ETImages(image_size=4), np.eye(30, 64, dtype=np.float32).reshape(30, 8, 8, 1), out=tmp_path / "run"
        )


@pytest.mark.parametrize(
    ("recipe", "flags", "same"),
    [
        (
            'task="et-images"\nsimple_baselines=false\nmodel={kind="vit",steps=2,memories=8}',
            "",
            "--against --model.kind vit --model.depth 2 --model.hidden 8",
        ),
        ('format=1\ntask="et-images"\nmodel.steps=2', "--model.kind vit", f"--model.kind vit --model.depth 2 {FORMER}"),
        ('format=1\ntask="et-text"\nmasked=true\nmodel={blocks=2,rounds=3}', "", "--masked --optimizer.muon 0"),
        (
            'format=1\ntask="et-text"\nmodel={kind="transformer",blocks=2}',
            "",
            "--model.kind transformer --model.depth 2 --optimizer.muon 0",
        ),
        (
            'format=1\ntask="classify"\nagainst=["et"]\nmodel.depth=3',
            "",
            "--against et --model.norms all --model.depth 3 --model.steps 3 "
            "--model.no-write-gradient --model.orthogonal-steps 0 --optimizer.muon 0",
        ),
        (
            'format=1\ntask="et-graphs"\nmodel={guarded=false,positions=2}',
            "",
            "--model.no-backtracking --model.eigenvectors 2",
        ),
        (
            'format=1\ntask="et-anomaly"\nsplits=1\nmodel={kind="gcn",steps=3}',
            "",
            "--seeds 1 --model.kind gcn --model.depth 6",
        ),
        ('format=1\ntask="et-images"\nmodel.memories=0', "", f"--model.memories 0 --model.global-memories 0 {FORMER}"),
        ('format=2\ntask="et-images"\nmodel={kind="vit",memories=256}', "", f"--model.kind vit {FORMER}"),
        ('format=2\ntask="sudoku"\nmodel.repel=true', "", "--study-searches"),
        ('format=2\ntask="sudoku"\nmodel.kind="et"', "", "--model.kind et --model.repel --study-searches"),
        ('task="hopfield-mil"\nrepeats=2', "", "--seeds 2"),
        ('format=2\ntask="et-density"\nmuon=0.5', "", "--optimizer.muon 0.5"),
        ('format=2\ntask="hopfield-mil"\nmodel.beta=2', "--model.kind max", "--model.kind max"),
    ],
)
def test_a_recipe_means_what_it_meant(recipe, flags, same, tmp_path):
    (tmp_path / "recipe.toml").write_text(recipe)
    name = re.search('task="(.*)"', recipe)[1]
    expected = configure(name, None, same.split())
    is_guarded = getattr(expected.model, "step", 0) is None and "et" in (expected.model.kind, *expected.against)
    if recipe.startswith("format=") and is_guarded:  # those formats took the plain step
        expected = dataclasses.replace(
            expected, model=dataclasses.replace(expected.model, step=expected.model.usual_step)
        )
    assert configure(name, str(tmp_path / "recipe.toml"), flags.split()) == expected
