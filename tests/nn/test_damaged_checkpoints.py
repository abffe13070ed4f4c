"""Whatever happens to a checkpoint, loading it gives a model or an InputError that names it."""

import io
import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from etils import epath

import energy_models as em
from energy_models.nn import et_checkpoint
from energy_models.nn.pretrained.architecture import Architecture
from energy_models.nn.pretrained.files import Checkpoint
from energy_models.nn.pretrained.preprocessing import Preprocessing
from tests.data.damage import assert_named, damaged, mistyped, refusals, revalued

INDEX = "model.safetensors.index.json"


def settings(folder):
    return Architecture.read(Checkpoint(folder)), Preprocessing.read(Checkpoint(folder), 3)


def change(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("vit", "config.json"),
        ("dinov2", "config.json"),
        ("clip", "preprocessor_config.json"),
        ("vit", INDEX),
        ("dinov2_swiglu", "model.safetensors"),
    ],
)
def test_damaged_pretrained_models(small_checkpoint, rng, name, file):
    folder = small_checkpoint(name)
    if file == INDEX:
        shard = (folder / "model.safetensors").rename(folder / "1.safetensors")
        weight_map = dict.fromkeys(safetensors.numpy.load_file(shard), shard.name)
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    spoilers = [damaged, mistyped, revalued, revalued] if file.endswith(".json") else [damaged, mistyped]
    assert_named(refusals(folder / file, lambda: em.nn.load_pretrained(folder), rng, spoilers, 8), folder)


@pytest.mark.parametrize("file", ["config.json", "preprocessor_config.json"])
@pytest.mark.parametrize("name", ["dinov2_swiglu", "clip"])
def test_settings_of_any_kind(small_checkpoint, rng, name, file):
    folder = small_checkpoint(name)
    assert_named(refusals(folder / file, lambda: settings(folder), rng, [revalued], 120), file)


def test_json_as_other_programs_save_it(small_checkpoint):
    folder = small_checkpoint("clip")
    expected = settings(folder)
    for path in folder.glob("*.json"):
        table = json.loads(path.read_text(), parse_int=float) | {"id2label": {"0": "café"}}
        path.write_text(json.dumps(table, ensure_ascii=False), encoding="cp1252")
    assert repr(settings(folder)) == repr(expected)


@pytest.mark.parametrize(
    ("file", "entries", "message"),
    [
        ("preprocessor_config.json", {"do_normalize": "false"}, "do_normalize must be true or false"),
        ("preprocessor_config.json", {"rescale_factor": 0}, "rescale_factor must be a positive number"),
        ("preprocessor_config.json", {"resample": -1}, "resample must be one of"),
        ("preprocessor_config.json", {"size": 13}, "must divide"),
        ("config.json", {"qkv_bias": "false"}, "qkv_bias must be true or false"),
        ("config.json", {"qkv_bias": False}, "holds biases"),
        ("config.json", {"num_attention_heads": True}, "one positive number for num_attention_heads"),
        ("config.json", {"num_channels": 2**30}, "channels, past the limit"),
    ],
)
def test_settings_that_would_be_misread(small_checkpoint, file, entries, message):
    change((folder := small_checkpoint("vit")) / file, **entries)
    with pytest.raises(em.InputError, match=message):
        em.nn.load_pretrained(folder)


def test_a_clone_without_its_large_files(small_checkpoint):
    (small := small_checkpoint("vit") / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(em.InputError, match="git lfs pull"):
        em.nn.load_pretrained(small.parent)


@pytest.fixture
def et_file(reference, tmp_path):
    weights = {name: reference("et_image")[name] for name in et_checkpoint._AXES}
    np.savez(tmp_path / "c.npz", **weights | {"POS_embed": weights["POS_embed"][:10]})
    return tmp_path / "c.npz"


def damaged_member(content, rng):
    """Packed anew, so that no checksum hides the damage."""
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        chosen = rng.choice(old.namelist())
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), rng) if name == chosen else old.read(name))
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore")  # NumPy remarks on odd headers
def test_damaged_et_checkpoints(et_file, rng):
    messages = refusals(et_file, lambda: et_checkpoint._read(epath.Path(et_file)), rng, [damaged, damaged_member], 100)
    assert_named(messages, et_file)


def test_an_altered_header_does_not_escape_the_checksum(et_file):
    content = et_file.read_bytes()
    at = content.index(b"<f8", content.index(b"Wenc.npy"))
    et_file.write_bytes(content[:at] + b"<f2" + content[at + 3 :])
    with pytest.raises(em.InputError, match="CRC"):
        em.nn.load_et_checkpoint(et_file)


def test_an_et_checkpoint_in_the_home_folder_whose_patches_do_not_tile(et_file, monkeypatch):
    monkeypatch.setenv("HOME", str(et_file.parent))
    with pytest.raises(em.InputError, match="do not make an image"):
        em.nn.load_et_checkpoint("~/c.npz", image_shape=(6, 24, 3))
