import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import energy_models as em
from energy_models.analysis import activations

WIDE = {"param_dtype": jnp.float64}
BODIES = {
    "vit": lambda rngs: em.nn.Transformer(8, 2, hidden=6, depth=2, **WIDE, rngs=rngs),
    "ait": lambda rngs: em.nn.Transformer(
        8,
        2,
        hidden=6,
        depth=2,
        workspace=lambda: em.nn.Workspace(8, slots=3, slot_dim=4, heads=2, top_k=2, **WIDE, rngs=rngs),
        **WIDE,
        rngs=rngs,
    ),
    "et": lambda rngs: et(rngs),
    "et-options": lambda rngs: et(rngs, memory="gelu", relative=True, self_attention=False, learn_beta=True),
    "et-ablated": lambda rngs: et(rngs, memory="logsumexp", key_term=False, terms={"own": Quartic()}),
}


class Quartic(nnx.Module):
    def __call__(self, g):
        return jnp.sum(g**4)


def et(rngs, **options):
    return em.nn.ETBlock(8, 2, None, 6, steps=2, **WIDE, **options, rngs=rngs)


def classifier(kind):
    model = em.nn.ImageClassifier((4, 4, 1), 2, 3, BODIES[kind](nnx.Rngs(0)), head="cls", rngs=nnx.Rngs(1))
    model.eval()
    return model


@pytest.fixture
def images(rng, float64):
    return rng.random((3, 4, 4, 1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", BODIES)
def test_looking_changes_neither_the_logits_nor_their_gradient(kind, images, assert_close):
    @jax.jit
    def both_ways(model):
        def through(call):
            return jax.value_and_grad(lambda images: jnp.sum(jnp.sin(call(images))))(images)

        return through(model), through(lambda images: activations(model, images, read=["attention"]).logits)

    assert_close(*both_ways(classifier(kind)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vit", "ait", "et"])
def test_every_place_is_read_and_an_edit_there_takes_effect(kind, images, assert_close):
    @jax.jit
    def look(model):
        whole = activations(model, images, read=["stream", "attention", "preactivation", "units"])
        places = [place for place in whole.values if place[1] == 1]
        edited = [activations(model, images, edit={place: lambda a: a[..., ::-1]}).logits for place in places]
        return whole, activations(model, whole.values["stream", 1], start=1).logits, edited

    (logits, values), resumed, edited = look(classifier(kind))
    shapes = {"stream": (3, 5, 8), "attention": (3, 2, 5, 5), "preactivation": (3, 5, 6), "units": (3, 5, 6)}
    expected = {(site, layer): shape for site, shape in shapes.items() for layer in (0, 1)} | {("stream", 2): (3, 5, 8)}
    assert {place: value.shape for place, value in values.items()} == expected
    assert_close(values["attention", 1].sum(-1), np.ones((3, 2, 5)))
    assert_close(resumed, logits)
    assert len(edited) == 4
    assert not any(np.allclose(other, logits, atol=1e-6) for other in edited)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"read": ["mlp"]}, "a site must be one of"),
        ({"edit": {("units", 2): abs}}, r"no \('units', 2\)"),
        ({"edit": {("units", 0): jnp.sum}}, "keep the shape"),
        ({"start": 3}, "start must be"),
    ],
)
def test_a_place_that_does_not_exist_is_refused(options, message, images):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: activations(classifier("vit"), images, **options))


@pytest.mark.slow
def test_a_look_does_not_write_a_workspace():
    rngs = nnx.Rngs(0)
    body = em.nn.Transformer(
        4, 0, depth=1, workspace=lambda: em.nn.Workspace(4, slots=2, slot_dim=2, heads=1, rngs=rngs), rngs=rngs
    )

    def writes(write):
        model = nnx.clone(classifier)
        em.analysis.activations(model, np.zeros((2, 2, 2, 1), np.float32), write=write)
        return model.body.layers[0].workspace.writes[...]

    classifier = em.nn.ImageClassifier((2, 2, 1), 1, 2, body, rngs=rngs)
    assert jax.jit(lambda: (writes(False), writes(True)))() == (0, 1)
