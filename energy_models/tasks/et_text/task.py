"""The task `et-text`: settings, model, loss and scores."""

import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, PRNGKeyArray

from energy_models.core.result import Descent
from energy_models.data import Dataset, characters
from energy_models.errors import InputError
from energy_models.nn import CausalET, ETBlock, LanguageModel, Transformer, in_parts, random_patch_mask
from energy_models.nn.language import Reading
from energy_models.tasks import migration
from energy_models.tasks.descending import BlockSettings, Descending
from energy_models.tasks.et_text import ngrams
from energy_models.tasks.et_text.windows import Windows, without_long_repeats
from energy_models.tasks.et_text.writing import CharacterModel
from energy_models.tasks.labels import ENERGY_TRANSFORMER, TRANSFORMER
from energy_models.tasks.reading import ReadsText
from energy_models.training.about import About, Label
from energy_models.training.batches import at_most, chunks
from energy_models.training.copies import Copies
from energy_models.training.fingerprints import PASSAGE, Fingerprints, among, passage_hashes
from energy_models.training.optimizer import AdamW
from energy_models.training.scoring import example_keys
from energy_models.training.settings import require_range
from energy_models.training.task import Facts, Fold, Scores, Task
from energy_models.training.unused import unused

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ALPHABET, _CHUNK, _BLOCKS = 10_000, 256, 4


@dataclass(frozen=True, kw_only=True)
class TextSettings(BlockSettings):
    """The model of `et-text`."""

    usual_step = 1.0

    kind: Literal["et", "transformer"] = "et"
    """An Energy Transformer, or an ordinary one with the same embedding, positions and read-out."""
    dim: int = 128
    """The width of a token."""
    heads: int = 8
    """Attention heads."""
    head_dim: int = 16
    """The width of a head."""
    memories: int = 384
    """Each ET block's memories."""
    hidden: int = 384
    """The width of a Transformer's MLP."""
    depth: int = 4
    """A Transformer's layers."""
    blocks: int | None = None
    """An ET's blocks, by default 4. A masked ET has one energy, and so one block."""
    rounds: int = 1
    """How often each causal block refreshes its keys."""
    steps: int = 1
    """Descent steps in each round."""
    step: float | None = None
    """The size of a descent step, or of the first in a search. By default 1.0, and less where the energy would rise."""
    backtracking: bool = False
    """Search for each step's size, which may then also grow."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of the body's matrix products. Parameters and energies stay in float32."""
    recompute: bool = False
    """Recompute each step in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "dim heads head_dim memories hidden depth blocks rounds steps", 1, prefix="model.")
        require_range(self, "step", 0, above=True, prefix="model.")


@dataclass(frozen=True, kw_only=True)
class ETText(ReadsText, Descending):
    """Model text character by character, beside n-grams and a Transformer. Without --data, on Python's manual."""

    short_name = "et-text"
    select = "-bits_per_char"
    whole_batch = True

    steps: int = 1000
    """Optimiser updates. A larger number extends a finished run."""
    batch_size: int = 16
    """Stretches of text per update."""
    eval_examples: int = 0
    """The most validation and test stretches to score; 0 for all."""
    optimizer: AdamW = field(default_factory=lambda: AdamW(learning_rate=6e-3, weight_decay=0.1))
    model: TextSettings = field(default_factory=TextSettings)
    context: int = 64
    """The characters that attention sees."""
    masked: bool = False
    """Predict hidden characters from both sides, with one energy for all tokens, instead of the next character."""
    hidden_share: float = 0.15
    """The share of the characters that a masked model does not see."""
    held_out: Literal["ends", "last_tenth"] = "ends"
    """Validate on the first fiftieth and test on the last tenth, or on that tenth's halves in turn, as for text8."""
    against: tuple[Literal["transformer"], ...] = ("transformer",)
    """Baselines to train on the same text, with as many parameters."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "context", 2)
        require_range(self, "hidden_share", 0, 1, above=True)

    def about(self) -> About:
        return About(
            model=ENERGY_TRANSFORMER if self.model.kind == "et" else TRANSFORMER,
            goal="fill in hidden characters of a text" if self.masked else "predict the next character of a text",
            data="the text of Python's own manual",
            examples="characters",
            labels={
                "bits_per_char": Label("cross-entropy", "the bits needed to encode a character, on average", "lower"),
                "accuracy": Label("accuracy", "the share of characters for which the first guess is right", "higher"),
                "n": Label("order of the n-gram"),
                "transformer": Label("Transformer", "the ordinary architecture, with as many parameters"),
                "3_gram": Label("3-gram model", "smoothed counts of what follows each two characters"),
                "best_n_gram": Label("best n-gram model", "smoothed counts, of the order that did best in validation"),
                "frequency": Label("character frequencies", "a guess that ignores the context"),
                "neighbours": Label("neighbour counts", "naive Bayes on the character to each side"),
            },
        )

    def count_examples(self, source: Any) -> int:
        windows = getattr(source, "source", source)
        return min(len(windows.symbols) - windows.start, len(source) * (windows.stride or windows.size))

    def open_data(self, facts: Facts | None = None) -> Dataset:
        if self.data is None:
            print("No --data was given, so the text is Python's own manual.", file=sys.stderr)
            return characters.python_manual()
        return characters.open_text(self.data, encoding=self.encoding)

    def conform(self, data: Dataset, facts: Facts) -> Dataset:
        renumbered: Any = characters.encode("".join(data.classes), facts["alphabet"], "the text")
        symbols = renumbered[self._symbols(data, least=0)]
        return dataclasses.replace(data, splits={"train": symbols}, classes=tuple(facts["alphabet"]))

    def split(self, data: Dataset) -> Sequence[Fold]:
        """As `held_out` says, once long repeats are cut. No scored stretch shares a passage with training."""
        symbols = self._symbols(data, least=3 * self._stretch)
        if data.audit != "full":
            return [self._divided(symbols)]
        if len(once := without_long_repeats(symbols)) < 3 * self._stretch:
            raise InputError(
                f"the text only repeats {len(once):,} characters; a context of {self.context} needs "
                f"{3 * self._stretch}. Give a text that is longer without its repeats."
            )
        fold, parts, counts = self._divided(once), {}, {}
        trained = passage_hashes(fold.train.symbols)
        for split, source in (("validation", fold.validation), ("test", fold.test)):
            copied = among(self._passages(source, with_start=True), trained)
            if copied.all():
                other = "last_tenth" if self.held_out == "ends" else "ends"
                raise InputError(
                    f"every stretch of the {split} text repeats a passage of the training text, so none is held out. "
                    f"Remove the repeats, or pass --held-out {other}."
                )
            parts[split] = self.without_examples(source, copied) if copied.any() else source
            counts[split] = self.count_examples(source) - self.count_examples(parts[split])
        return [dataclasses.replace(fold, **parts, copies=Copies(len(symbols) - len(once), **counts))]

    def _divided(self, symbols: characters.Symbols) -> Fold:
        """The first fiftieth is at least one stretch."""
        validation, test = max(len(symbols) // 50, self._stretch), len(symbols) * 9 // 10
        if self.held_out == "last_tenth":
            middle = (test + len(symbols)) // 2
            halves = (self._scored(symbols[:middle], test), self._scored(symbols, middle))
            return Fold(Windows(symbols[:test], self._stretch), *halves)
        held_out = (self._scored(symbols[:validation], self._first_scored), self._scored(symbols, test))
        return Fold(Windows(symbols[validation:test], self._stretch), *held_out)

    def test_source(self, data: Dataset) -> Any:
        return self._scored(self._symbols(data, least=self._stretch), self._first_scored)

    def fingerprints(self, source: Any) -> Fingerprints:
        """Hashes of passages of 64 characters: every one of the training text, and two for each scored stretch.

        They end at its first scored character and start at its last, so one lies in any long text that it overlaps.
        """
        return self._passages(source)

    def _passages(self, source: Any, with_start: bool = False) -> Fingerprints:
        """`with_start` adds the one that a stretch starts with, which finds a repeat no longer than the stretch."""
        windows = getattr(source, "source", source)
        hashes = passage_hashes(windows.symbols)
        if windows.stride is None:
            return hashes[:, None]
        first = windows.start + getattr(source, "indices", np.arange(len(windows))) * windows.stride
        start = np.minimum(first + windows.stride, len(windows.symbols)) - windows.size
        places = [first - PASSAGE + 1, first + windows.stride - 1, *[start] * with_start]
        return hashes[np.clip(np.stack(places, 1), 0, len(hashes) - 1)]

    def describe(self, data: Dataset, fold: Fold) -> Facts:
        if len(data.classes) > _MAX_ALPHABET:
            raise InputError(f"the text has {len(data.classes):,} distinct characters; the limit is {_MAX_ALPHABET:,}")
        return {"alphabet": "".join(data.classes)}

    def build(self, facts: Facts, rngs: nnx.Rngs) -> CharacterModel:
        model = self.model
        sizes = (model.dim, model.heads, model.head_dim)
        options: dict[str, Any] = {"relative": True, "dtype": model.dtype, "rngs": rngs}

        def block() -> ETBlock:
            descent: dict[str, Any] = {"steps": model.steps, "step": self.own_step(), "recompute": model.recompute}
            parts = descent | options | self.block_parts(rngs)
            return ETBlock(*sizes, model.memories, learn_beta=True, **parts)

        body: Any
        if model.kind == "transformer":
            body = Transformer(*sizes, model.hidden, depth=model.depth, **options)
        else:
            body = block() if self.masked else CausalET([block() for _ in range(self._blocks)], rounds=model.rounds)
        return CharacterModel(facts["alphabet"], body, self.context, self.masked, rngs)

    def loss(self, model: LanguageModel, batch: Any, key: PRNGKeyArray) -> tuple[Array, dict[str, Any]]:
        def of_part(model: LanguageModel, batch: Any, keys: PRNGKeyArray) -> tuple[Array, Array, list[Descent]]:
            reading, targets, scored = self._predict(model, batch, keys)
            return optax.softmax_cross_entropy_with_integer_labels(reading.logits, targets), scored, reading.descents

        nats, scored, runs = in_parts(
            of_part, self.accumulate, model, batch, jax.random.split(key, len(batch["symbols"]))
        )
        # A causal round cannot rise, and its last energy would cost a further evaluation: only scoring checks it.
        return nats.mean(where=scored), {"descents": runs} if self.masked else {}

    def score(self, model: LanguageModel, batch: Any, keys: PRNGKeyArray) -> dict[str, Any]:
        reading, targets, scored = self._predict(model, batch, keys)
        nats = optax.softmax_cross_entropy_with_integer_labels(reading.logits, targets)
        return {
            "bits": nats.sum(-1, where=scored) / math.log(2),
            "correct": (reading.logits.argmax(-1) == targets).sum(-1, where=scored),
            "characters": scored.sum(-1),
            "descents": reading.descents,
        }

    def summarise(self, values: Mapping[str, np.ndarray]) -> Scores:
        bits, correct, count = (float(np.sum(values[name], dtype=float)) for name in ("bits", "correct", "characters"))
        return {"bits_per_char": bits / count, "accuracy": correct / count} if count else {"bits_per_char": math.nan}

    def baselines(self, fold: Fold, facts: Facts) -> Mapping[str, Scores]:
        if self.model.kind != "et":
            return {}
        vocabulary, counted = len(facts["alphabet"]), len(fold.train.symbols)
        if self.masked:
            return self._masked_baselines(fold, vocabulary)
        validation, test = (getattr(source, "source", source) for source in (fold.validation, fold.test))
        validated = validation.symbols[validation.start if self.held_out == "last_tenth" else 0 :]
        text = np.concatenate([fold.train.symbols, test.symbols[test.start :], validated])
        bits, choosing = np.split(ngrams.kneser_ney_bits(text, counted, vocabulary), [-len(validated)], 1)
        order, stretches = 1 + int(choosing.mean(1).argmin()), getattr(fold.test, "indices", np.arange(len(test)))
        means = bits[:, np.isin(np.arange(bits.shape[1]) // test.stride, stretches)].mean(1).tolist()
        return {"3_gram": {"bits_per_char": means[2]}, "best_n_gram": {"bits_per_char": means[order - 1], "n": order}}

    def rivals(self) -> Mapping[str, Task]:
        if not self.against or self.model.kind != "et":
            return {}
        return {"transformer": dataclasses.replace(self, model=self._equal_transformer())}

    def figures(self, model: LanguageModel, fold: Fold) -> Mapping[str, "Figure"]:
        from energy_models.tasks.panels import by_stage, total_and_terms

        batch = next(chunks(fold.test, 8))
        reading = jax.jit(self._predict)(model, batch, example_keys(np.arange(len(batch["symbols"]))))[0]
        if not reading.descents:
            return {}
        if self.masked:
            return {"energy": total_and_terms(reading.descents[0], "stretches of test text")}
        caption = (
            "Each character's own energy, in a stretch of test text. Each round has new keys, and so a new energy."
        )
        return {"energy": by_stage(jax.tree.map(lambda values: values[0], reading.descents), "round", caption)}

    def unused_settings(self) -> dict[str, str]:
        found = super().unused_settings() | unused("" if self.masked else "hidden_share", "without masked", prefix="")
        if self.model.kind != "et":
            found |= unused("memories blocks", self.of_kind("which has model.hidden and model.depth"))
            return found | unused("rounds steps step backtracking recompute", self.of_kind())
        if self.masked:
            one_energy = "with masked, whose one block has one energy; model.steps makes it deeper"
            found |= unused("rounds" if self.model.blocks == 1 else "rounds blocks", one_energy)
        return found | unused("hidden depth", self.of_kind("which has model.memories and model.blocks"))

    def migrate_settings(self, table: dict[str, Any]) -> dict[str, Any]:
        if (model := migration.model_table(table)).get("kind", self.model.kind) == "transformer":
            migration.rename(model, memories="hidden", blocks="depth")
        elif model.get("blocks") == _BLOCKS:  # it was the default, which a masked model ignored
            model["blocks"] = "None"
        return super().migrate_settings(table)

    def former_defaults(self, table: Mapping[str, Any]) -> dict[str, Any]:
        return super().former_defaults(table) | {"model": migration.shared(table, memories="hidden", blocks="depth")}

    @property
    def _blocks(self) -> int:
        return 1 if self.masked else self.model.blocks or _BLOCKS

    @property
    def _stretch(self) -> int:
        return self.context + (not self.masked)

    @property
    def _first_scored(self) -> int:
        return 0 if self.masked else 1

    def _scored(self, symbols: characters.Symbols, start: int) -> Any:
        # A causal stretch scores only its second half, so that every character has half a context or more.
        stride = self.context if self.masked else self.context // 2
        return at_most(Windows(symbols, self._stretch, start, stride), self.eval_examples)

    def _symbols(self, data: Dataset, least: int) -> characters.Symbols:
        symbols: Any = data.splits["train"]
        if data.kind != "text":
            raise InputError("et-text needs text: a file's path, or the result of energy_models.data.open_text")
        if len(symbols) < least:
            raise InputError(f"the text has {len(symbols):,} characters; a context of {self.context} needs {least}")
        return symbols

    def _hide(self, keys: PRNGKeyArray) -> Bool[Array, "B N"]:
        count = max(round(self.hidden_share * self.context), 1)
        return jax.vmap(lambda key: random_patch_mask(key, self.context, count))(keys)

    def _predict(self, model: LanguageModel, batch: Any, keys: PRNGKeyArray) -> tuple[Reading, Array, Array]:
        """The readings, the symbols that their logits predict, and which of those count."""
        symbols, scored = jnp.asarray(batch["symbols"]), batch["scored"]
        if not self.masked:
            return jax.vmap(model.trace)(symbols[:, :-1]), symbols[:, 1:], scored[:, 1:]
        hidden = self._hide(keys)
        return jax.vmap(model.trace)(symbols, hidden), symbols, scored & hidden

    def _masked_baselines(self, fold: Fold, vocabulary: int) -> dict[str, Scores]:
        guessers, parts = ngrams.NeighbourCounts(fold.train.symbols, vocabulary), []
        for number, batch in enumerate(chunks(fold.test, _CHUNK)):
            hidden = np.asarray(self._hide(example_keys(number * _CHUNK + np.arange(len(batch["symbols"])))))
            parts.append(guessers.scores(batch["symbols"], hidden, batch["scored"]))
        joined = jax.tree.map(lambda *values: np.array(values), *parts)
        return {name: self.summarise(joined[name]) for name in parts[0]}

    def _equal_transformer(self) -> TextSettings:
        """As many layers as leave the MLP at least twice the tokens' width, with that MLP sized to match."""
        model, dim = self.model, self.model.dim
        width = model.heads * model.head_dim
        block = (2 * width + model.memories + 1) * dim + model.heads + 1
        budget = self._blocks * block - 2 * dim
        without_mlp, per_unit = 4 * dim * width + 3 * width + 6 * dim, 2 * dim + 1
        layers = max(budget // (without_mlp + 2 * dim * per_unit), 1)
        hidden = max(round((budget / layers - without_mlp) / per_unit), 1)
        return dataclasses.replace(model, kind="transformer", depth=layers, hidden=hidden)
