"""Transformer Doctor against its authors' code."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import energy_models as em
from energy_models.analysis.doctor import (
    Sensitivity,
    class_rules,
    masked_images,
    patch_background,
    patch_foreground,
    sensitivities,
)


class Network(nnx.Module):
    """The authors' classifier, on tokens, made of our layers."""

    depth, patches = 2, 9

    def __init__(self, weights, pooled):
        self.weights, self.pooled = nnx.data(weights), pooled

    def dense(self, name, x):
        return x @ self.weights[f"{name}_w"] + self.weights[f"{name}_b"]

    def embed(self, tokens):
        return tokens

    def layer(self, index, x, tap):
        layer = em.nn.Transformer(8, 2, hidden=16, depth=1, eps=1e-6, param_dtype=float, rngs=nnx.Rngs(0)).layers[0]
        parts = {"ln1": [layer.attention_norm], "ln2": [layer.mlp_norm], "fc1": [layer.expand], "fc2": [layer.contract]}
        parts |= {"qkv": [layer.attention.query, layer.attention.key, layer.attention.value]}
        for name, modules in (parts | {"out": [layer.attention.out]}).items():
            w, b = (jnp.split(self.weights[f"block{index}_{name}_{kind}"], len(modules), -1) for kind in "wb")
            for module, kernel, bias in zip(modules, w, b, strict=True):
                (module.scale if name.startswith("ln") else module.kernel)[...], module.bias[...] = kernel, bias
        return layer(x, tap=tap)[0]

    def read_out(self, x):
        x = jax.nn.standardize(x, epsilon=1e-6) * self.weights["lnf_w"] + self.weights["lnf_b"]
        return self.dense("head", jnp.tanh(self.dense("pre", x.mean(1) if self.pooled else x[:, 0])))


@pytest.fixture(params=["cls", "mean"])
def case(request, reference, float64):
    r = {
        key.partition("/")[2]: value
        for key, value in reference("doctor_losses").items()
        if key.startswith(request.param)
    }
    weights = {key.removeprefix("param_"): value for key, value in r.items() if key.startswith("param_")}

    def at(weights, form, prefix=""):
        model = Network(weights, request.param == "mean")
        (found,) = sensitivities(model, r[f"{prefix}tokens"], r[f"{prefix}labels"], [1], form)
        assert found.tokens == (slice(None) if model.pooled else slice(1))
        return dataclasses.replace(found, tokens=slice(1))  # the authors take token 0 even where it is a patch

    return r, weights, at


@pytest.mark.slow
def test_the_released_losses_and_their_gradients(case, assert_close):
    r, weights, at = case

    def losses(weights):
        found, rules = at(weights, "released"), r["rule_grad"][r["labels"]] > 0
        masks = r["pixel_mask"][..., None]
        values = {
            "idi": found.on_background(patch_foreground(masks, 4)).sum() / masked_images(masks),
            "isi_released": found.units_penalty(rules).mean(),
            "isi_complement": found.units_penalty(~rules).mean(),
        }
        return values, (values, found.values, found.gradients)

    gradients, (values, inside, pulls) = jax.jit(jax.jacrev(losses, has_aux=True))(weights)
    assert_close(values, {name: r[name] for name in values})
    for site, name in {"attention": "attn", "preactivation": "preact"}.items():
        assert_close([inside[site], pulls[site]], [r[name], r[f"{name}_grad"]])
    for loss, gradient in gradients.items():
        joined = [
            np.concatenate([np.ravel(part) for part in parts])
            for parts in (gradient.values(), (r[f"d_{loss}_{name}"] for name in gradient))
        ]
        assert_close(*joined)
    assert np.array_equal(patch_foreground(r["pixel_mask"][..., None], 4), r["patch_foreground"])


@pytest.mark.slow
def test_the_rules_and_the_papers_equations(case, assert_close):
    r, weights, at = case

    @jax.jit
    def measure(weights):
        released, paper = at(weights, "released", "rule_"), at(weights, "paper")
        positive = [jax.nn.relu(part["preactivation"]) for part in (released.gradients, released.values)]
        losses = [paper.on_background(r["patch_foreground"] > 0), paper.units_penalty(r["paper_rule"][r["labels"]] > 0)]
        return positive, released.evidence(), at(weights, "paper", "rule_").evidence(), losses

    (pull, u), evidence, z, losses = jax.device_get(measure(weights))
    assert_close([pull, u], [r[name].reshape(u.shape) for name in ("rule_grad_pos", "rule_preact_pos")])
    assert_close([z.reshape(3, 10, -1).mean(1), *losses], [r["paper_zbar"], r["paper_idi"], r["paper_isi"]])
    for name, given, form, threshold in [
        ("rule_grad", evidence, "released", r["tau"]),
        ("rule_grad", evidence, "coherent", r["tau"]),
        ("rule_actgrad", (pull * u)[:, 0], "released", r["tau"]),
        ("paper_rule", z, "paper", r["paper_tau"]),
    ]:
        assert np.array_equal(class_rules(given, r["rule_labels"], 3, form, threshold), r[name])


@pytest.mark.slow
def test_the_coherent_penalty_is_per_image_over_all_tokens_and_outside_the_rule(case, assert_close):
    r, weights, at = case
    rules, u = r["rule_grad"][r["labels"]] > 0, r["preact"]
    slope = jax.grad(lambda u: jax.nn.gelu(u, approximate=False).sum())(u)
    use = np.maximum(len(u) * r["preact_grad"] / slope, 0) * np.maximum(jax.nn.gelu(u, approximate=False), 0)
    assert_close(jax.jit(lambda w: at(w, "coherent").units_penalty(rules))(weights), (use.sum(1) * ~rules).sum(1))


def test_few_images_still_give_a_rule_and_none_forbid_nothing():
    rules = class_rules(np.array([[0.0, 1.0, 0.1]]), np.array([0]), 2, "coherent", 0.15)
    assert rules.tolist() == [[False, True, False], [True, True, True]]


def test_the_pixel_share_counts_pixels_and_ignores_the_class_token():
    background = patch_background(np.float32([[1, 1, 1, 0, 0, 0], [1, 1, 0, 0, 0, 0]])[None, ..., None], 2)
    assert background.tolist() == [[0, 0.75, 1]]
    for on_class_token in (0.0, 0.999):
        row = np.r_[on_class_token, (1 - on_class_token) * np.array([0.2, 0.4, 0.4])]
        one = Sensitivity(
            values={"attention": np.broadcast_to(row, (1, 2, 4, 4))}, gradients={}, form="coherent", tokens=slice(None)
        )
        assert one.pixel_share(background) == pytest.approx([0.7])
