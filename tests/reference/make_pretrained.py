"""Writes pretrained.npz: what the transformers library computes. It needs torch and transformers, and the Hub.

The small checkpoints are stored whole, as the bytes of their files.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image
from sklearn.datasets import load_sample_image

PUBLISHED = {
    "google/vit-base-patch16-224": (hf.ViTForImageClassification, hf.ViTImageProcessorPil),
    "facebook/dinov2-small": (hf.Dinov2Model, hf.BitImageProcessorPil),
    "facebook/vit-mae-base": (hf.ViTMAEModel, hf.ViTImageProcessorPil),
}
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 12, "patch_size": 4}
WIDE = SIZES | {"intermediate_size": 12}
TEXT = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4, "vocab_size": 4}
DECODER = {"decoder_hidden_size": 4, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 1}
SQUASH = hf.ViTImageProcessorPil(size={"height": 12, "width": 12})
CROP = hf.CLIPImageProcessorPil(size={"shortest_edge": 15}, crop_size={"height": 12, "width": 12})
SMALL = {
    "vit": (hf.ViTForImageClassification, hf.ViTConfig(**WIDE, num_labels=3), SQUASH),
    "vit_plain": (hf.ViTForImageClassification, hf.ViTConfig(**WIDE, qkv_bias=False, hidden_act="gelu_new"), SQUASH),
    "mae": (hf.ViTMAEForPreTraining, hf.ViTMAEConfig(**WIDE, **DECODER, decoder_intermediate_size=4), SQUASH),
    "dinov2": (hf.Dinov2ForImageClassification, hf.Dinov2Config(**SIZES, mlp_ratio=2, num_labels=3), CROP),
    "dinov2_swiglu": (hf.Dinov2ForImageClassification, hf.Dinov2Config(**SIZES, use_swiglu_ffn=True), CROP),
    "clip": (hf.CLIPModel, hf.CLIPConfig(vision_config=WIDE, text_config=TEXT, projection_dim=5), CROP),
}


@torch.no_grad()
def outputs(model, pixels):
    """The last tokens (after the final norm, except in CLIP), and what the model's head makes of them."""
    options = {} if "dinov2" in model.config.model_type else {"interpolate_pos_encoding": True}
    if model.config.model_type == "clip":
        result = model.vision_model(pixels, **options)
        return result.last_hidden_state, model.visual_projection(result.pooler_output)
    if model.config.model_type == "vit_mae":  # keep all the patches, in their order
        model.base_model.embeddings.config.mask_ratio = 0.0
        count = pixels[0, 0].numel() // model.config.patch_size**2
        options["noise"] = torch.arange(count).float().expand(len(pixels), -1)
    tokens = model.base_model(pixels, **options).last_hidden_state
    if hasattr(model, "classifier"):
        return tokens, model(pixels, **options).logits
    return tokens, torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], -1) if not options else tokens[:, 0]


def main():
    torch.manual_seed(0)
    photo = Image.fromarray(load_sample_image("flower.jpg")).resize((150, 100))
    stored = {"photo": np.asarray(photo)}
    for name, (kind, processor) in PUBLISHED.items():
        pixels = processor.from_pretrained(name)(photo, return_tensors="pt").pixel_values
        tokens, head = outputs(kind.from_pretrained(name).eval(), pixels)
        stored |= {f"{name}/tokens": tokens[:, ::64], f"{name}/head": head}
    for name, (kind, config, processor) in SMALL.items():
        model = kind(config).eval()
        for parameter in model.parameters():
            parameter.data = 0.5 * torch.randn_like(parameter)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            processor.save_pretrained(folder)
            stored |= {f"{name}/files/{path.name}": np.fromfile(path, np.uint8) for path in Path(folder).iterdir()}
        cases = {"own": processor(photo, return_tensors="pt").pixel_values}
        for case, size in {"larger": (20, 16), "smaller": (8, 8)}.items():
            corner = photo.crop((60, 40, 60 + size[1], 40 + size[0]))
            cases[case] = processor(corner, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        for case, pixels in cases.items():
            stored[f"{name}/{case}/tokens"], stored[f"{name}/{case}/head"] = outputs(model, pixels)
    np.savez_compressed(Path(__file__).with_name("pretrained.npz"), **{k: np.asarray(v) for k, v in stored.items()})


if __name__ == "__main__":
    main()
