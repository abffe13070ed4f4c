"""The task `hopfield-mil`: classifying bags of instances, by cross-validation."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from energy_models.data import Dataset, Subset, bags, tables
from energy_models.energies.modern import Separation
from energy_models.errors import InputError
from energy_models.nn import HopfieldPooling, in_parts
from energy_models.tasks import migration
from energy_models.tasks.descending import Descending
from energy_models.tasks.reading import ReadsTables, file_settings, warn_of_unused_folds
from energy_models.tasks.scores import roc_auc
from energy_models.training.about import About, Label
from energy_models.training.folds import Parts, cross_validation
from energy_models.training.optimizer import AdamW
from energy_models.training.settings import require_range
from energy_models.training.task import Facts, Fold, Scores, Task
from energy_models.training.unused import unused

Pooling = Literal["hopfield", "mean", "max"]
_LARGEST_DEVIATION = 5.0  # a feature that is rare in training can be huge in a test bag


@dataclass(frozen=True, kw_only=True)
class BagSettings:
    """The model of `hopfield-mil`."""

    kind: Pooling = "hopfield"
    """How a bag's instances become one vector."""
    dim: int = 64
    """The width of the embedding."""
    depth: int = 1
    """The embedding's layers."""
    heads: int = 8
    """Hopfield heads."""
    head_dim: int = 8
    """The width of a head."""
    beta: float = 1.0
    """The inverse temperature."""
    steps: int = 1
    """Hopfield reads."""
    separation: Separation = "softmax"
    """How the instances are weighted."""

    def __post_init__(self) -> None:
        require_range(self, "dim depth heads head_dim steps", 1, prefix="model.")
        require_range(self, "beta", 0, above=True, prefix="model.")


class BagClassifier(nnx.Module):
    """logit = linear(pool(embed(standardised instances))), for one bag of shape (N, F)."""

    def __init__(self, features: int, model: BagSettings, mean: Any, std: Any, dropout: Any, rngs: nnx.Rngs) -> None:
        self.mean, self.std = (nnx.Variable(jnp.broadcast_to(jnp.float32(value), features)) for value in (mean, std))
        self.dropout = nnx.Variable(jnp.float32(dropout))
        widths = [features] + [model.dim] * (model.depth - 1)
        self.embedding = nnx.List([nnx.Linear(width, model.dim, rngs=rngs) for width in widths])
        self.head = nnx.Linear(model.dim, 1, rngs=rngs)
        self.kind = model.kind
        options: dict[str, Any] = {name: getattr(model, name) for name in ("head_dim", "beta", "steps", "separation")}
        # The values stay as they are embedded, so the three poolings differ only in how they weigh instances.
        options |= {"normalise": ("states", "stored"), "project": ("states", "stored")}
        hopfield = model.kind == "hopfield"
        self.pooling = HopfieldPooling(model.dim, model.heads, **options, rngs=rngs) if hopfield else None

    def embed(self, instances: Float[Array, "N F"], key: PRNGKeyArray | None = None) -> Float[Array, "N D"]:
        """Each instance's embedding. A `key` drops features, as in training."""
        x = jnp.clip((instances - self.mean[...]) / self.std[...], -_LARGEST_DEVIATION, _LARGEST_DEVIATION)
        if key is not None:
            kept = 1 - self.dropout[...]
            x = jnp.where(jax.random.bernoulli(key, kept, x.shape[1:]), x / kept, 0)
        for layer in self.embedding:
            x = jax.nn.relu(layer(x))
        return x

    def __call__(
        self, instances: Float[Array, "N F"], valid: Bool[Array, " N"], key: PRNGKeyArray | None = None
    ) -> Array:
        x = self.embed(instances, key)
        if self.pooling is not None:
            pooled = self.pooling(x, valid=valid)
        else:
            pooled = (
                x.mean(0, where=valid[:, None]) if self.kind == "mean" else x.max(0, where=valid[:, None], initial=0)
            )
        return self.head(pooled)[0]


@dataclass(frozen=True, kw_only=True)
class HopfieldMIL(ReadsTables, Descending):
    """Classify bags of instances by Hopfield, mean and max pooling. Without --data, on generated bags."""

    short_name = "hopfield-mil"
    select = "auc"
    whole_batch = True

    steps: int = 400
    """Optimiser updates. A larger number extends a finished run."""
    batch_size: int = 16
    """Bags per update, for each fold."""
    eval_every: int = 50
    """Steps between scores on the validation bags."""
    optimizer: AdamW = field(default_factory=lambda: AdamW(learning_rate=2e-3, weight_decay=0.1))
    model: BagSettings = field(default_factory=BagSettings)
    against: tuple[Pooling, ...] = ("mean", "max")
    """Other poolings to train on the same folds."""
    folds: int = 10
    """Stratified folds. Each is the test set once, and the next one is its validation set."""
    seeds: int = 1
    """Repetitions of the cross-validation, side by side, each with its own folds and weights."""
    dropouts: tuple[float, ...] = (0.0, 0.25, 0.5, 0.75)
    """The shares of features to drop in training. Validation picks one for each fold."""
    bag_column: str | None = None
    """In a table: the column that names each row's bag."""
    positive: str | None = None
    """The label of the positive class, if its name does not tell."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "folds", 3)
        require_range(self, "seeds", 1)
        require_range(self, "dropouts", 0, 0.99)
        if not self.dropouts:
            raise InputError("dropouts needs at least one value")
        if "hopfield" in (self.model.kind, *self.against) and self.model.dim % self.model.heads:
            raise InputError(f"model.heads must divide model.dim, {self.model.dim}, got {self.model.heads}")

    def about(self) -> About:
        poolings = {
            "hopfield": Label("Hopfield pooling network", "one that weighs a bag's instances by a Hopfield retrieval"),
            "mean": Label("mean pooling network", "one that averages a bag's instances"),
            "max": Label("max pooling network", "one that takes each feature's maximum over a bag's instances"),
        }
        return About(
            model=poolings[self.model.kind],
            goal="classify bags of instances, where only the whole bag has a label",
            data="generated bags, half of which hold one or two telling instances",
            examples="bags",
            labels=poolings,
        )

    def open_data(self, facts: Facts | None = None) -> Dataset:
        if self.data is None:
            print("No --data was given, so the bags are generated.", file=sys.stderr)
            return bags.generated_bags()
        return self.read(self.data, "bags", facts, bag_column=self.bag_column, positive=self.positive)

    def conform(self, data: Dataset, facts: Facts) -> Dataset:
        ours, theirs = facts["columns"], _columns(data)
        if data.shape[1] != facts["features"] or (ours and theirs and ours != theirs):
            raise InputError(
                f"the bags must have the {facts['features']} feature columns that the model was trained on, "
                f"in the same order; they have {data.shape[1]}, starting {theirs[:8]} against {ours[:8]}"
            )
        return data

    def split(self, data: Dataset) -> Sequence[Fold]:
        parts: Any = list(data.splits.values())
        if not all(isinstance(part, bags.Bags) for part in parts):
            raise InputError("hopfield-mil needs bags: a file's path, or the result of energy_models.data.open_bags")
        warn_of_unused_folds(self, data)
        source = bags.Bags.joined(parts)
        owner = np.repeat(np.arange(len(source)), np.diff(source.offsets))

        def fold(parts: Parts) -> Fold:
            seen = source.features[np.isin(owner, parts.train)].astype(float)
            # A feature that is constant in training has untrained weights, so it is switched off.
            scaling = {"mean": seen.mean(0), "std": np.where(np.ptp(seen, axis=0) > 0, seen.std(0), np.inf)}
            sources = (Subset(source, part) for part in parts[:3])
            return Fold(*sources, inputs=scaling, copies=parts.copies).capped(self.eval_examples)

        seeds = [(self.seed, number) for number in range(self.seeds)]
        drawn = cross_validation(data, source.labels, self.fingerprints(source), self.folds, seeds)
        return [fold(drawn[0])] * self.seeds if len(parts) > 1 else list(map(fold, drawn))

    def example_identity(self, example: Any) -> Any:
        return np.unique(example["instances"][example["valid"]], axis=0)  # in any order, and without the padding

    def describe(self, data: Dataset, fold: Fold) -> Facts:
        return {"features": data.shape[1], "columns": _columns(data), "classes": list(data.classes)}

    def candidates(self) -> Sequence[Mapping[str, float]]:
        return [{"dropout": share} for share in self.dropouts]

    def build(self, facts: Facts, rngs: nnx.Rngs, mean: Any = 0.0, std: Any = 1.0, dropout: Any = 0.0) -> BagClassifier:
        return BagClassifier(facts["features"], self.model, mean, std, dropout, rngs)

    def loss(self, model: BagClassifier, batch: Any, key: PRNGKeyArray) -> Array:
        bags = (batch["instances"], batch["valid"], jax.random.split(key, len(batch["label"])))
        logits = in_parts(lambda model, *bags: jax.vmap(model)(*bags), self.accumulate, model, *bags)
        return optax.sigmoid_binary_cross_entropy(logits, batch["label"]).mean()

    def score(self, model: BagClassifier, batch: Any, keys: PRNGKeyArray) -> dict[str, Any]:
        values = {"logit": jax.vmap(model)(batch["instances"], batch["valid"]), "label": batch["label"]}
        if (pooling := model.pooling) is not None:
            values["descent"] = jax.vmap(lambda x, valid: pooling.descend(model.embed(x), valid=valid))(
                batch["instances"], batch["valid"]
            )
        return values

    def summarise(self, values: Mapping[str, np.ndarray]) -> Scores:
        logits, labels = values["logit"], values["label"]
        return {"auc": roc_auc(logits, labels), "accuracy": float(np.mean((logits > 0) == labels))}

    def descends(self) -> bool:
        return self.model.kind == "hopfield"

    def unused_settings(self) -> dict[str, str]:
        found = unused("" if self.descends() else "heads head_dim beta steps separation", self.of_kind())
        return super().unused_settings() | found | file_settings(self, "bag_column positive")

    def migrate_settings(self, table: dict[str, Any]) -> dict[str, Any]:
        migration.rename(table, repeats="seeds")
        return super().migrate_settings(table)

    def rivals(self) -> Mapping[str, Task]:
        models = {kind: dataclasses.replace(self.model, kind=kind) for kind in self.against if kind != self.model.kind}
        return {kind: dataclasses.replace(self, model=model, against=()) for kind, model in models.items()}


def _columns(data: Dataset) -> list[str]:
    return [tables.key(name) for name in getattr(data.splits["train"], "columns", ())]
