"""Finds a GPT-2 checkpoint and reads its weights. Nothing here needs JAX."""

import json
from pathlib import Path

import hlotext

DEFAULT = "openai-community/gpt2"
FILES = ["config.json", "model.safetensors", "vocab.json", "merges.txt"]
LAYER_PARTS = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]


def find(model, files=FILES):
    """A folder as it is, or a model of that name on the Hugging Face hub."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(model, name) for name in files]
    return Path(paths[0]).parent


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def weight_shapes(config):
    """By name, in the order that the modules take them."""
    width = config["n_embd"]
    sizes = [
        (width,),
        (width, 3 * width),
        (width, width),
        (width,),
        (width, 4 * width),
        (4 * width, width),
    ]
    parts = {
        f"h.{n}.{part}": size
        for n in range(config["n_layer"])
        for part, size in zip(LAYER_PARTS, sizes, strict=True)
    }
    shapes = {
        "wte.weight": (config["vocab_size"], width),
        "wpe.weight": (config["n_positions"], width),
    }
    for part, size in {**parts, "ln_f": (width,)}.items():
        shapes |= {f"{part}.weight": size, f"{part}.bias": size[-1:]}
    return shapes


def read_weights(folder):
    arrays = hlotext.load_arrays(folder / "model.safetensors")
    arrays = {name.removeprefix("transformer."): array for name, array in arrays.items()}
    return [arrays[name] for name in weight_shapes(read_config(folder))]
