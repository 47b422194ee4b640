"""Writes FP8 checkpoints in each format, and widens them again, with torch."""

import json

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.weight_files import INDEX_FILE
from tests.support.checkpoints.text import write_files


def compressed_tensors(format="float-quantized", weights=(), **keys):
    own = {
        "num_bits": 8,
        "type": "float",
        "strategy": "channel",
        "symmetric": True,
        "group_size": None,
        **dict(weights),
    }
    groups = {"group_0": {"targets": ["Linear"], "weights": own, "input_activations": {"num_bits": 8, "type": "float"}}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, **keys}


# Where it is declared, how, and the shape of a scale.
FORMATS = {
    "compressed-tensors by channel": ("config", compressed_tensors(sparsity_config={}, transform_config={}), (-1, 1)),
    "compressed-tensors by tensor": ("config", compressed_tensors("naive-quantized", {"strategy": "tensor"}), (1,)),
    "modelopt by channel": ("config", {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (-1,)),
    "modelopt by tensor": ("own file", {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}, ()),
}


def load(folder):
    from safetensors.torch import load_file

    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def save(folder, config, tensors):
    """Scales go in a file apart from their weights, as they may at the end of a shard."""
    from safetensors.torch import save_file

    places = {name: "scales.safetensors" if "scale" in name else "weights.safetensors" for name in tensors}
    checkpoint = write_files(folder, config=config)
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return checkpoint


def quantise(original, folder, format="compressed-tensors by channel", change=lambda tensors: None):
    """The head is quantised too, and the first layer's last matrix is ignored."""
    import torch

    place, declared, shape = FORMATS[format]
    config, tensors = Checkpoint(original).read_json("config.json"), load(original)
    matrices = sorted(name for name in tensors if tensors[name].ndim == 2 and (".0." in name or "head" in name))
    for name in matrices[:-1]:
        largest = tensors[name].abs().amax(1) if -1 in shape else tensors[name].abs().max()
        scale = (largest / 400).reshape(shape).to(torch.bfloat16 if place == "config" else torch.float32)
        tensors[name] = (tensors[name] / scale.reshape(-1, 1)).to(torch.float8_e4m3fn)
        tensors |= {f"{name}_scale": scale, name.replace(".weight", ".input_scale"): torch.ones(())}
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
    change(tensors)
    if place == "config":
        return save(folder, config | {"quantization_config": declared}, tensors)
    write_files(folder, hf_quant_config=declared)
    return save(folder, config, tensors)


def widened_by_torch(checkpoint, folder):
    tensors, config = load(checkpoint.folder), checkpoint.read_json("config.json")
    scales = {name.removesuffix("_scale"): tensors.pop(name) for name in list(tensors) if name.endswith("_scale")}
    tensors |= {name: tensors[name].float() * scales[name].float().reshape(-1, 1) for name in scales.keys() & tensors}
    return save(folder, config | {"quantization_config": None}, tensors)


def with_kv_scales(original, folder, scales):
    """Returns the folder of a copy that has these tensors in the attention of layer 1."""
    import torch

    added = {f"model.layers.1.self_attn.{name}": torch.tensor(float(each)) for name, each in scales.items()}
    return save(folder / "scaled", Checkpoint(original).read_json("config.json"), load(original) | added).folder
