import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import energy_models as em

SMALL = ("vit", "vit_plain", "mae", "dinov2", "dinov2_swiglu", "clip")
PUBLISHED = ("google/vit-base-patch16-224", "facebook/dinov2-small", "facebook/vit-mae-base")


@pytest.fixture(scope="module")
def expected(reference):
    return reference("pretrained")


@jax.jit
def outputs(model, image):
    x = model.body(model.embed(image[None]))
    return x if model.input_norm else model.body.norm(x), model(image[None])


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("case", "size"), [("own", None), ("larger", (20, 16)), ("smaller", (8, 8))])
def test_small_models_equal_the_transformers_library(name, case, size, small_checkpoint, expected):
    folder, photo = small_checkpoint(name), expected["photo"] / np.float32(255)
    image = em.nn.pretrained_pixels(folder, photo) if size is None else photo[40:, 60:][: size[0], : size[1]]
    tokens, head = outputs(em.nn.load_pretrained(folder, image_size=size), image)
    np.testing.assert_allclose(tokens, expected[f"{name}/{case}/tokens"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(head, expected[f"{name}/{case}/head"], atol=1e-4, rtol=0)


@pytest.mark.skipif(not os.environ.get("ENERGY_MODELS_HUB"), reason="ENERGY_MODELS_HUB=1 allows 900 MB of downloads")
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_equal_the_transformers_library(name, expected):
    tokens, head = outputs(em.nn.load_pretrained(name), em.nn.pretrained_pixels(name, expected["photo"] / 255))
    np.testing.assert_allclose(tokens[:, ::64], expected[f"{name}/tokens"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(head, expected[f"{name}/head"], atol=1e-4, rtol=0)


def test_shards_in_bfloat16_under_a_configuration_that_windows_saved(small_checkpoint, assert_close):
    folder = small_checkpoint("vit")
    whole = em.nn.load_pretrained(folder, classes=2)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    shards = {name: f"{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        part = {name: value.astype(jnp.bfloat16) for name, value in tensors.items() if shards[name] == shard}
        safetensors.numpy.save_file(part, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-16", newline="\r\n")
    assert_close(jax.tree.leaves(em.nn.load_pretrained(folder, classes=2)), jax.tree.leaves(whole), 2**-8)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"model_type": "swin"}, "model_type 'swin'"),
        ("config.json", {"hidden_size": 16}, "calls for .* of shape"),
        ("config.json", {"num_hidden_layers": 1}, "more layers"),
        ("config.json", {"num_hidden_layers": 3}, "holds nothing"),
        ("config.json", {"num_hidden_layers": 10**6}, "past the limit"),
        ("config.json", {"patch_size": [4, 2]}, "one positive number for patch_size"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act 'relu'"),
        ("preprocessor_config.json", {"image_std": [0, 1, 1]}, "image_std positive"),
        ("preprocessor_config.json", {"size": {"height": 13, "width": 13}}, "must divide"),
        ("config.json", b"[]", "no JSON object"),
        ("model.safetensors", b"version https://git-lfs", "cannot read model.safetensors"),
        ("model.safetensors", None, "never loaded"),
        ("preprocessor_config.json", None, "has no preprocessor_config.json"),
    ],
)
def test_a_faulty_checkpoint_is_named(small_checkpoint, file, change, message):
    path = small_checkpoint("vit") / file
    content = json.dumps(json.loads(path.read_text()) | change).encode() if isinstance(change, dict) else change
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        em.nn.load_pretrained(path.parent)


@pytest.mark.parametrize("source", ["", "typo", "./models/typo", "/no/such"])
def test_a_mistyped_folder_is_not_looked_for_on_the_hub(source):
    with pytest.raises(em.InputError, match="no such folder"):
        em.nn.load_pretrained(source)
