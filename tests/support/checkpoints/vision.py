"""Small random checkpoints with towers, pictures to show them, and the logits that transformers gives for those."""

import copy
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.families.towers.sizing import Size
from shardline.models.vision.pictures import cut
from shardline.workers.media.items import MediaItem
from tests.support.checkpoints.families import GEMMA
from tests.support.checkpoints.recent_families import (
    GEMMA4,
    GEMMA4_E,
    NGRAMS,
    QWEN3_5,
    QWEN4,
    QWEN_EXPERTS,
    SMALL,
    write_random,
)
from tests.support.engine.in_process import request

IMAGE_ID = 505
ABOUT_A_SQUARE = "What color is the square? Describe it."
TOWER = {"hidden_size": 48, "intermediate_size": 80, "initializer_range": 0.1}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 48, "patch_size": 4}
QWEN_TOWER = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
QWEN_PROCESSOR = ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 16 * 64, "longest_edge": 60 * 64}})
QWEN_IDS = {"image_token_id": IMAGE_ID, "video_token_id": 506, "vision_start_token_id": 507}
GEMMA4_TOWER = TOWER | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "position_embedding_size": 256,
}
GEMMA4_PROCESSOR = ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70})


def mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}}


# By the name that tests know it under: the architecture, its config, and its image processor's name and settings.
VISION_FAMILIES = {
    "smolvlm": (
        "Idefics3",
        {"text_config": SMALL | {"model_type": "llama"}, "vision_config": SIGLIP, "scale_factor": 3},
        ("Idefics3", {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}),
    ),
    "qwen2.5-vl": (
        "Qwen2_5_VL",
        {
            "text_config": {key: value for key, value in SMALL.items() if key != "head_dim"} | mrope(2, 3, 3),
            "vision_config": QWEN_TOWER | {"window_size": 24, "fullatt_block_indexes": [1]},
            **QWEN_IDS,
        },
        QWEN_PROCESSOR,
    ),
    "qwen3-vl": (
        "Qwen3VL",
        {
            "text_config": SMALL | mrope(6, 5, 5),
            "vision_config": QWEN_TOWER | {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1, 2]},
            **QWEN_IDS,
        },
        QWEN_PROCESSOR,
    ),
    "qwen3.5": (
        "Qwen3_5",
        {"text_config": QWEN3_5 | mrope(2, 1, 1), "vision_config": QWEN_TOWER, **QWEN_IDS},
        QWEN_PROCESSOR,
    ),
    "qwen4": (
        "Qwen4Moe",
        {"text_config": QWEN4 | QWEN_EXPERTS | NGRAMS | mrope(2, 1, 1), "vision_config": QWEN_TOWER, **QWEN_IDS},
        QWEN_PROCESSOR,
    ),
    "gemma3": (
        "Gemma3",
        {
            "text_config": GEMMA | {"head_dim": 64, "hidden_size": 64},
            "vision_config": SIGLIP | {"vision_use_head": False},
            "mm_tokens_per_image": 36,
            "image_token_index": IMAGE_ID,
        },
        ("Gemma3", {"size": {"height": 48, "width": 48}}),
    ),
    "gemma4": (
        "Gemma4",
        {
            "text_config": GEMMA4 | {"use_bidirectional_attention": "vision"},
            "vision_config": GEMMA4_TOWER | {"standardize": True},
        },
        GEMMA4_PROCESSOR,
    ),
    "gemma4-e": (
        "Gemma4",
        {"text_config": GEMMA4_E, "vision_config": GEMMA4_TOWER | {"use_clipped_linears": True}},
        GEMMA4_PROCESSOR,
    ),
}


def write_vision_family(folder, name, text=(), tower=()):
    """`text` and `tower` change the two halves of the config."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    family, settings, (processor, options) = copy.deepcopy(VISION_FAMILIES[name])
    settings["text_config"].update(text)
    settings["vision_config"].update(tower)
    write_random(folder, f"{family}ForConditionalGeneration", {"image_token_id": IMAGE_ID} | settings)
    getattr(transformers, f"{processor}ImageProcessorPil")(**options).save_pretrained(folder)
    tensors = load_file(path := folder / "model.safetensors")
    for key, tensor in tensors.items():  # transformers leaves these constant, and then they would prove nothing.
        if key.endswith(("_min", "_max")):
            tensors[key] = (1.5 + torch.rand(())) * (-1 if key.endswith("_min") else 1)
        elif key.endswith(("position_embedding_table", "projection_weight")):
            tensors[key] = 0.3 * torch.randn_like(tensor)
    save_file(tensors, path, {"format": "pt"})
    return folder


def drawing(seed, width=90, height=61):
    random, image = np.random.default_rng(seed), Image.new("RGB", (width, height), "white")
    for _ in range(12):
        (left, right), (top, bottom) = np.sort(random.integers(0, [[width], [height]], (2, 2))).tolist()
        ImageDraw.Draw(image).ellipse((left, top, right, bottom), tuple(random.integers(0, 256, 3).tolist()))
    return image


def square(colour, width=96):
    image = Image.new("RGB", (width, 80), "white")
    image.paste(colour, (20, 12, 76, 68))
    return image


@dataclass(frozen=True)
class Question:
    request: object
    images: list


def question(folder, parts, max_tokens=4, **sampling):
    """Each part is a picture, or a number of tokens of text. Every piece of a picture has one such token after it."""
    vision, token_ids, media = Checkpoint(folder).vision, [], []
    for part in parts:
        if isinstance(part, int):
            token_ids += [3 + (7 * position) % 490 for position in range(len(token_ids), len(token_ids) + part)]
            continue
        for pixels in cut(part, vision.sizing.fit(Size(*part.size)), vision.resampling):
            rows, columns = (edge // vision.token_side for edge in pixels.shape[:2])
            media.append(MediaItem.of(pixels, len(token_ids), rows * columns, columns))
            token_ids += [vision.placeholder_id] * media[-1].length + [4]
    asked = replace(request(token_ids, max_tokens, **sampling), media=tuple(media))
    return Question(asked, [part for part in parts if not isinstance(part, int)])


class Reference:
    def __init__(self, folder, dtype="float32"):
        import torch
        import transformers

        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, dtype))
        kind = Checkpoint(folder).read_json("preprocessor_config.json")["image_processor_type"].removesuffix("Pil")
        self.model, self.processor = (
            model.eval(),
            getattr(transformers, f"{kind}Pil").from_pretrained(folder),
        )

    def logits_for(self, asked, answer):
        """[generated tokens, vocabulary]: those from which transformers would have drawn each token of the answer."""
        import torch

        image_id = self.model.config.image_token_id
        token_ids = torch.tensor([[*asked.request.token_ids.tolist(), *answer.token_ids[:-1]]])
        for item in asked.request.media:
            token_ids[0, item.offset : item.end] = image_id
        inputs = {"input_ids": token_ids}
        if asked.images:
            inputs |= self.processor([asked.images], return_tensors="pt")
            marks = {"gemma3": "token_type_ids", "idefics3": "unused"}.get(self.model.config.model_type)
            inputs[marks or "mm_token_type_ids"] = (token_ids == image_id).long()
        others = ("unused", "num_crops", "num_soft_tokens_per_image")
        with torch.no_grad():
            output = self.model(**{key: each for key, each in inputs.items() if key not in others})
        return output.logits[0, -len(answer.token_ids) :].float().numpy()
