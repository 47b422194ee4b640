"""Whisper and T5 checkpoints, real and random, requests for them, and what transformers makes of those."""

from dataclasses import replace

import numpy as np

from shardline.models.speech.rules import TranscriptRules
from shardline.workers.media.items import MediaItem
from tests.support.engine.in_process import request

WHISPER, T5 = "openai/whisper-tiny", "google/flan-t5-small"
T5_PROMPTS = ["Translate to German: The house is very old.", "Answer the question: what colour is the sky?"]
ROWS, MEL_BINS, VOCAB = 150, 16, 301
END, START, NO_TIMESTAMPS, FIRST_TIMESTAMP = 140, 141, 149, 150
RULES = TranscriptRules((3, 64, *range(START, FIRST_TIMESTAMP)), (5, END), END, FIRST_TIMESTAMP, True, 160)


def _save(model, folder):
    """Biases and norms start as constants, which would hide a mix-up among them."""
    import torch

    with torch.no_grad():
        for name, each in model.named_parameters():
            if each.ndim == 1 or "relative_attention_bias" in name:
                each += 0.3 * torch.randn_like(each)
    model.save_pretrained(folder)
    return folder


def write_whisper(folder, num_heads=3, head_size=16):
    import torch
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    torch.manual_seed(0)
    config = WhisperConfig(
        vocab_size=VOCAB,
        num_mel_bins=MEL_BINS,
        d_model=num_heads * head_size,
        encoder_layers=3,
        decoder_layers=2,
        encoder_attention_heads=num_heads,
        decoder_attention_heads=num_heads,
        encoder_ffn_dim=96,
        decoder_ffn_dim=64,
        max_source_positions=ROWS,
        max_target_positions=128,
        init_std=(num_heads * head_size) ** -0.5,
        decoder_start_token_id=START,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
        begin_suppress_tokens=None,
    )
    return _save(WhisperForConditionalGeneration(config), folder)


def write_t5(folder, **options):
    import torch
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 3, "num_layers": 3, "num_decoder_layers": 2} | options
    config = T5Config(vocab_size=VOCAB, feed_forward_proj="gated-gelu", decoder_start_token_id=0, **sizes)
    return _save(T5ForConditionalGeneration(config), folder)


def speech(seed):
    return MediaItem.of(np.random.default_rng(seed).standard_normal((2 * ROWS, MEL_BINS), np.float32), 0, ROWS)


def text(seed):
    length = (150, 1, 37, 70)[seed % 4]
    return MediaItem.of(np.random.default_rng(seed).integers(VOCAB, size=length, dtype=np.int32), 0, length)


def asking(item, prompt_length, max_tokens, **sampling):
    prompt = np.random.default_rng(prompt_length).integers(END, size=prompt_length)
    return replace(request(prompt, max_tokens, **sampling), media=(item,))


def load(folder, dtype="float32"):
    from transformers import AutoConfig, T5ForConditionalGeneration, WhisperForConditionalGeneration

    is_t5 = AutoConfig.from_pretrained(folder).model_type == "t5"
    return (T5ForConditionalGeneration if is_t5 else WhisperForConditionalGeneration).from_pretrained(
        folder, dtype=dtype
    )


def logits_for(model, asked, answer):
    """Returns [generated tokens, vocabulary]."""
    import torch

    data = torch.tensor(asked.media[0].data, device=model.device)
    given = {"input_ids": data[None].long()} if data.ndim == 1 else {"input_features": data.T[None].to(model.dtype)}
    tokens = torch.tensor([[*asked.token_ids.tolist(), *answer.token_ids[:-1]]], device=model.device)
    with torch.no_grad():
        return model(**given, decoder_input_ids=tokens).logits[0, len(asked.token_ids) - 1 :].float().cpu().numpy()


def transcript_scores(asked, answer, logits):
    """Returns the logits as transformers' rules for a transcript with timestamps leave them."""
    import torch
    from transformers import GenerationConfig, WhisperTimeStampLogitsProcessor

    latest = RULES.latest_start - FIRST_TIMESTAMP
    config = GenerationConfig(
        no_timestamps_token_id=NO_TIMESTAMPS, eos_token_id=END, max_initial_timestamp_index=latest
    )
    rules, prompt, scores = (
        WhisperTimeStampLogitsProcessor(config, len(asked.token_ids)),
        asked.token_ids,
        logits.copy(),
    )
    scores[:, RULES.suppressed] = scores[0, RULES.suppressed_first] = -np.inf
    befores = (torch.tensor([[*prompt.tolist(), *answer.token_ids[:index]]]) for index in range(len(scores)))
    return np.concatenate([rules(each, torch.tensor(row[None])) for each, row in zip(befores, scores, strict=True)])
