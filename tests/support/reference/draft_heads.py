"""The logits of two passes of a draft head, as `head_logits` returns them, from transformers and from plain PyTorch."""

import json

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

from tests.support.reference.transformers import load_model


@torch.no_grad()
def mtp_logits(folder, token_ids):
    """transformers reads the head from the checkpoint itself. Most of its configs have to be told that there is one."""
    from transformers.modeling_layers import MtpModel

    model, ids = load_model(folder), torch.tensor([list(token_ids)])
    config, base = model.config.get_text_config(), model.get_decoder()
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    config.mtp_layer_types = (getattr(config, "layer_types", None) or [None])[-1:]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{config.num_hidden_layers}\."]
    head = MtpModel.from_pretrained(model).eval()
    streams = []
    if hasattr(base, "hyper_connection_mixer"):  # The head reads the residual streams before they are mixed.
        head.layers[0].hnorm.group_size = None  # vLLM and SGLang norm them as one vector, and transformers each alone.
        for owner in (base, head.layers[0]):
            owner.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    hidden, logits = base(ids[:, :-2], use_cache=False).last_hidden_state, []
    for shifted in (ids[:, 1:-1], ids[:, 2:]):
        positions = torch.arange(1, ids.shape[1] - 1)[None]
        hidden = head.forward_layer(0, streams[-1] if streams else hidden, positions, None, input_ids=shifted)
        logits.append(head.shared_head(hidden)[0].numpy())
    return np.stack(logits)


class Eagle3:
    """A draft as the paper describes it (arXiv 2503.01840, section 3.1), with the options that later ones have."""

    def __init__(self, folder, model, normed_residual=False, normed_output=False):
        path, config = folder / "pytorch_model.bin", json.loads((folder / "config.json").read_text())
        stored = torch.load(path) if path.exists() else load_file(folder / "model.safetensors")
        self.config = config.get("transformer_layer_config", config)
        self.tensors = {
            "embed_tokens": model.get_input_embeddings().weight,
            "lm_head": model.lm_head.weight,
            **{
                name.removeprefix("midlayer.").removeprefix("layers.0.").removesuffix(".weight"): each
                for name, each in stored.items()
            },
        }
        self.normed_residual, self.normed_output = normed_residual, normed_output

    def linear(self, name, x):
        return x @ self.tensors[name].T

    def norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.tensors[name], self.config["rms_norm_eps"])

    def fuse(self, taps):
        if "fc_norm.0" in self.tensors:
            taps = [self.norm(f"fc_norm.{index}", tap) for index, tap in enumerate(taps)]
        joined = torch.cat(taps, -1)
        return self.linear("fc", self.norm("input_norm", joined) if "input_norm" in self.tensors else joined)

    def heads(self, kind, x):
        heads = self.linear(f"self_attn.{kind}_proj", x).unflatten(-1, (-1, self.config["head_dim"])).transpose(0, 1)
        if kind == "v":
            return heads
        if f"self_attn.{kind}_norm" in self.tensors:
            heads = self.norm(f"self_attn.{kind}_norm", heads)
        half = heads.shape[-1] // 2
        angles = torch.outer(torch.arange(len(x)), self.config["rope_theta"] ** (-torch.arange(half) / half))
        turned = torch.complex(heads[..., :half], heads[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    def __call__(self, token_ids, features):
        """Returns the logits for all of the model's tokens, and the features of the next pass."""
        normed = self.norm("hidden_norm", features)
        x = torch.cat([self.norm("input_layernorm", self.tensors["embed_tokens"][token_ids]), normed], -1)
        distances = torch.arange(len(x))[:, None] - torch.arange(len(x))
        seen = (distances >= 0) & (distances < self.config.get("sliding_window", len(x)))
        mixed = functional.scaled_dot_product_attention(*(self.heads(kind, x) for kind in "qkv"), seen, enable_gqa=True)
        hidden = self.linear("self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        hidden = hidden + (normed if self.normed_residual else features)
        x = self.norm("post_attention_layernorm", hidden)
        gated = functional.silu(self.linear("mlp.gate_proj", x)) * self.linear("mlp.up_proj", x)
        hidden = hidden + self.linear("mlp.down_proj", gated)
        output, logits = self.norm("norm", hidden), torch.full((len(x), self.config["vocab_size"]), -torch.inf)
        logits[:, self.tensors.get("t2d", slice(None))] = self.linear("lm_head", output)
        return logits, output if self.normed_output else hidden


@torch.no_grad()
def eagle3_logits(folder, base, token_ids, taps, **options):
    """The draft reads the inputs of the layers in `taps`, or with none the model's last hidden states."""
    model, ids, unnormed = load_model(base), torch.tensor(list(token_ids)), []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: unnormed.append(inputs[0]))
    *inputs, last = model(ids[None, :-2], output_hidden_states=True).hidden_states
    draft = Eagle3(folder, model, **options)
    first, features = draft(ids[1:-1], draft.fuse([[*inputs, *unnormed][tap][0] for tap in taps]) if taps else last[0])
    return np.stack([first, draft(ids[2:], features)[0]])
