"""The settings of an image classifier, and the model that they describe."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from energy_models.energies.modern import Separation
from energy_models.errors import InputError
from energy_models.nn import ETBlock, ImageClassifier, ImageWorkspace, LatentTransformer, Transformer, Workspace
from energy_models.nn.classifier import Classification, Head, Norms
from energy_models.nn.latents import LatentKind
from energy_models.nn.pretrained.architecture import Architecture
from energy_models.nn.pretrained.files import Checkpoint
from energy_models.nn.pretrained.preprocessing import Preprocessing
from energy_models.tasks.descending import BlockSettings
from energy_models.tasks.images import as_images
from energy_models.tasks.sizing import with_equal_size
from energy_models.training.settings import require_range
from energy_models.training.task import Facts
from energy_models.training.unused import unused

Kind = Literal["ait", "vit", "et", "coordination", "perceiver", "set-transformer", "luna"]
Ablation = Literal[
    "none", "reset-memory", "no-balance", "no-hopfield", "no-memory", "no-self-attention", "no-bottleneck"
]
_WRITE = "slots write_heads top_k"
_MEMORY = "slot_dim momentum balance write_gradient orthogonal_steps beta learn_beta read_steps separation"
_ORTHOGONAL_STEPS = 8
_UNUSED_BY_ABLATION = {
    "no-balance": "balance",
    "no-hopfield": "beta read_steps separation",
    "no-memory": f"{_WRITE} {_MEMORY}",
    "no-self-attention": "heads",
    "no-bottleneck": "top_k",
}


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings(BlockSettings):
    """An image classifier."""

    usual_step = 0.5

    kind: Kind = "ait"
    """An Associative Transformer, a ViT, an Energy Transformer, a ViT with a workspace per image, or one of latents."""
    patch_size: int | None = None
    """The side of a patch. By default the one nearest to a quarter of the image, up to 16."""
    dim: int = 96
    """The width of a token."""
    heads: int = 4
    """Attention heads, which share that width."""
    hidden: int = 192
    """The MLP's width."""
    depth: int = 2
    """Layers."""
    memories: int = 192
    """An ET's memories."""
    steps: int = 2
    """An ET's descent steps."""
    head: Head = "flatten"
    """How the tokens become one vector."""
    norms: Norms = "input"
    """With "input" each token is normalised. The paper's "all" normalises each patch, and hides its brightness."""
    positions: bool = False
    """Add a learned vector to each token."""
    step: float | None = None
    """The size of an ET's descent step. By default 0.5, and less where the energy would rise."""
    slots: int = 16
    """The rows of a workspace's memory, or the latents of a Perceiver, a Set Transformer or Luna."""
    slot_dim: int = 16
    """Their width."""
    write_heads: int = 4
    """The heads of the write."""
    top_k: int | None = None
    """The tokens that each head of each slot takes. By default 1/64 of a batch, or for coordination 1/3 of an image."""
    momentum: float = 0.9
    """The weight of the old memory in a write."""
    balance: float = 0.01
    """The weight of the balance loss."""
    write_gradient: bool = True
    """Let the task's gradient reach the write. Without it the write is the published one."""
    orthogonal_steps: int | None = None
    """Newton–Schulz steps that keep the slots apart after a write. By default 8, or none without write_gradient."""
    beta: float = 1.0
    """The read's inverse temperature."""
    learn_beta: bool = False
    """Train it."""
    read_steps: int = 1
    """The read's descent steps."""
    separation: Separation = "softmax"
    """How the read weighs the slots."""
    ablation: Ablation = "none"
    """One of the paper's changes to the Associative Transformer."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of attention's and the MLP's matrix products."""
    pretrained: str | None = None
    """A Hugging Face name or folder to fine-tune. The kind is then vit, and sizes and head are the checkpoint's."""
    pretrained_rate: float = 0.02
    """The learning rate of its weights, as a share of the new head's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = "patch_size dim heads hidden depth memories steps slots slot_dim write_heads top_k read_steps"
        require_range(self, sizes, 1, prefix="model.")
        require_range(self, "step beta", 0, above=True, prefix="model.")
        require_range(self, "momentum", 0, 1, prefix="model.")
        require_range(self, "balance orthogonal_steps pretrained_rate", 0, prefix="model.")
        if self.pretrained is not None:
            if self.kind not in ("ait", "vit"):
                raise InputError(f"model.pretrained gives a ViT, not model.kind {self.kind}")
            object.__setattr__(self, "kind", "vit")
        if self.ablation != "none" and self.kind != "ait":
            raise InputError(f"model.ablation is for model.kind ait, not {self.kind}")

    @property
    def has_memory(self) -> bool:
        """Whether the model has the Associative Transformer's workspaces."""
        return self.kind == "ait" and self.ablation != "no-memory"

    @property
    def has_latents(self) -> bool:
        """Whether the tokens meet only through learned latent vectors."""
        return self.kind in get_args(LatentKind)

    def checkpoint(self) -> tuple[Architecture, Preprocessing]:
        """What the pretrained model's configuration says."""
        files = Checkpoint(self.pretrained or "")
        architecture = Architecture.read(files)
        return architecture, Preprocessing.read(files, architecture.channels)

    def known_patch_size(self) -> int | None:
        """The patch size, unless the data is to decide it."""
        if self.pretrained is None:
            return self.patch_size
        own = self.checkpoint()[0].patch_size
        if self.patch_size not in (None, own):
            raise InputError(f"{self.pretrained} has patches of {own} pixels, not model.patch_size {self.patch_size}")
        return own

    def pretrained_facts(self) -> Facts:
        """What `build` needs of a pretrained model, with its own pixel statistics."""
        if self.pretrained is None:
            return {}
        architecture, pixels = self.checkpoint()
        return {"pretrained": dataclasses.asdict(architecture), "mean": list(pixels.mean), "std": list(pixels.std)}

    def build(self, facts: Facts, rngs: nnx.Rngs, **parts: Any) -> ImageClassifier:
        """The model, for the `facts` of a classifying task. `parts` are an ET's `attention` and `terms`."""
        if self.pretrained is not None:
            if facts["shape"][2] != (channels := facts["pretrained"]["channels"]):
                raise InputError(f"{self.pretrained} takes images of {channels} channels, not {facts['shape'][2]}")
            pixels: dict[str, Any] = {"mean": tuple(facts["mean"]), "std": tuple(facts["std"]), "dtype": self.dtype}
            return Architecture(**facts["pretrained"]).build(facts["shape"], len(facts["classes"]), **pixels, rngs=rngs)
        body: Transformer | ETBlock | LatentTransformer
        options: dict[str, Any] = {"dtype": self.dtype, "rngs": rngs}
        if self.kind == "et":
            body = ETBlock(
                self.dim,
                self.heads,
                None,
                self.memories,
                steps=self.steps,
                step=self.step_without_search,
                **parts,
                **options,
            )
        elif self.has_latents:
            options |= {"kind": self.kind, "depth": self.depth, "latents": self.slots}
            body = LatentTransformer(dim=self.dim, heads=self.heads, hidden=self.hidden, **options)
        else:
            options |= {"workspace": self._workspace(facts, rngs), "qkv_bias": False, "final_norm": False}
            heads = 0 if self.ablation == "no-self-attention" else self.heads
            body = Transformer(self.dim, heads, None, self.hidden, depth=self.depth, **options)
        return ImageClassifier(
            facts["shape"],
            facts["patch_size"],
            len(facts["classes"]),
            body,
            head=self.head,
            norms=self.norms,
            positions=self.positions,
            question_dim=facts["question"],
            mean=tuple(facts["mean"]),
            std=tuple(facts["std"]),
            rngs=rngs,
        )

    def baseline(self, kind: Kind) -> "ClassifierSettings":
        """Another kind with the same embedding and head. Its MLP makes up the number of parameters.

        An ET's steps share their weights, so its baseline has one layer. An ET, AiT or Coordination keeps its size.
        """
        depth = 1 if self.kind == "et" else self.depth
        other = dataclasses.replace(self, kind=kind, ablation="none", top_k=None, depth=depth, pretrained=None)
        # A one-pixel image will do: the data changes only the embedding and the head, which all kinds share.
        facts = {"shape": (1, 1, 1), "patch_size": 1, "classes": "a", "question": 0, "mean": [0], "std": [1]}
        facts |= {"batch": 1, "writes_per_epoch": 1}
        if kind != "vit" and not other.has_latents:
            return other
        return with_equal_size(other, self, lambda model, rngs: model.build(facts, rngs))

    def unused_settings(self) -> dict[str, str]:
        """Those that this model ignores, for `Task.unused_settings`."""
        kind, ablation = f"with model.kind {self.kind}", f"with model.ablation {self.ablation}"
        if self.kind == "et":
            found = unused("hidden depth", f"{kind}, which has model.memories and model.steps")
        else:
            found = unused("memories steps step", kind)
        if self.pretrained is None:
            found |= unused("pretrained_rate", "without model.pretrained")
        else:
            found |= unused("dim heads hidden depth head norms positions", "with model.pretrained")
        if self.kind == "ait":
            return found | unused(_UNUSED_BY_ABLATION.get(self.ablation, ""), ablation)
        if self.has_latents:
            return found | unused(f"write_heads top_k {_MEMORY}", kind)
        return found | unused(_MEMORY if self.kind == "coordination" else f"{_WRITE} {_MEMORY}", kind)

    def _workspace(self, facts: Facts, rngs: nnx.Rngs) -> Any:
        patches = facts["shape"][0] * facts["shape"][1] // facts["patch_size"] ** 2
        shared: dict[str, Any] = {"slots": self.slots, "heads": self.write_heads, "rngs": rngs}
        if self.kind == "coordination":
            top_k = self.top_k or max(patches // 3, 1)
            return functools.partial(ImageWorkspace, self.dim, **shared, top_k=top_k)
        if not self.has_memory:
            return None
        orthogonal_steps = (
            _ORTHOGONAL_STEPS * self.write_gradient if self.orthogonal_steps is None else self.orthogonal_steps
        )
        return functools.partial(
            Workspace,
            self.dim,
            **shared,
            slot_dim=self.slot_dim,
            top_k=None if self.ablation == "no-bottleneck" else self.top_k or max(facts["batch"] * patches // 64, 1),
            **{
                name: getattr(self, name) for name in ("momentum", "beta", "learn_beta", "separation", "write_gradient")
            },
            orthogonal_steps=orthogonal_steps,
            steps=self.read_steps,
            read="attention" if self.ablation == "no-hopfield" else "hopfield",
            reset_every=facts["writes_per_epoch"] if self.ablation == "reset-memory" else None,
        )


def trace(model: ImageClassifier, batch: Any, parts: int = 1) -> Classification:
    """The model's work on a batch of images, with or without questions."""
    return model.trace(as_images(batch), batch.get("question"), parts=parts)


def usage(model: Any, traced: Classification) -> dict[str, Float[Array, " layers"]]:
    """`Workspace.usage` in each layer of an Associative Transformer, after the call that gave `traced`."""
    found = [layer.workspace.usage(one) for layer, one in zip(model.body.layers, traced.broadcasts, strict=True)]
    return {name: jnp.stack([layer[name] for layer in found]) for name in found[0]}


def layer_unit(task: Any) -> str:
    """What a figure calls one stage of a classifying task's model."""
    return "descent step" if task.model.kind == "et" else "layer"
