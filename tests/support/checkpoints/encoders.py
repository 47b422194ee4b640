"""Encoders' checkpoints, real and small, and what transformers computes for them."""

import json
import string
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.workers.engine import rank
from tests.support.checkpoints.text import write_files
from tests.support.engine.in_process import request
from tests.support.engine.threads import threaded_replica

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Crème brûlée, 北京 and 🙂 [SEP] have little to do with it.",
]
SIZES = {
    "vocab_size": 101,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 160,
    "initializer_range": 0.1,
}
MODERNBERT = {"num_hidden_layers": 3, "local_attention": 20, "pad_token_id": 1, "cls_token_id": 0, "sep_token_id": 2}


def write_encoder(folder, architecture="BertModel", **overrides):
    """Small and random, with norms and biases that are not the identity, and a token for each letter."""
    import torch
    import transformers

    kind, is_bert = getattr(transformers, architecture), architecture.startswith("Bert")
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | {"num_labels": 1, "type_vocab_size": 2 if is_bert else 1} | overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *string.ascii_letters]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(pieces[:4])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    framing = processors.BertProcessing if is_bert else processors.RobertaProcessing
    tokenizer.post_processor = framing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(folder / "tokenizer.json"))
    return Checkpoint(folder)


def write_bare(folder, architecture="BertModel", **overrides):
    """A config and nothing else."""
    return write_files(folder, config={"architectures": [architecture], "num_labels": 1} | SIZES | overrides)


def write_modules(folder, pooling, *after):
    """As sentence-transformers saves them."""
    names = ["Transformer", "Pooling", *after]
    modules = [
        {"path": f"{index}_{name}" * bool(index), "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(names)
    ]
    write_files(folder / "1_Pooling", config=pooling)
    (folder / "modules.json").write_text(json.dumps(modules))
    return Checkpoint(folder)


def with_logit_score(folder, **tokens):
    kinds = {"": "base.modules.transformer.Transformer", "1_LogitScore": "cross_encoder.modules.logit_score.LogitScore"}
    write_files(folder / "1_LogitScore", config=tokens)
    write_files(
        folder, modules=[{"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in kinds.items()]
    )
    return folder


def ragged_requests(config):
    """From one token to the model's limit. Every other one is a pair, if the model has two segments."""
    generator, requests = np.random.default_rng(0), []
    for index, length in enumerate((17, config.max_positions, 1, 65, 2, 64)):
        token_ids = generator.integers(config.vocab_size, size=length)
        token_ids[5:7] = 1  # RoBERTa's padding token, which takes no position.
        is_pair = index % 2 and config.num_segments > 1
        requests.append(replace(request(token_ids, 0), second_segment=length // 3 if is_pair else None))
    return requests


@contextmanager
def threaded_encoder(settings):
    """Yields rank 0 of a replica of threads. Its ranks take the group that threaded_replica gives to a decoder's."""
    with (
        mock.patch("shardline.workers.engine.pooling_rank.MpiGroup", lambda *given: rank.MpiGroup(*given)),
        threaded_replica(settings) as driver,
    ):
        yield driver


class Reference:
    def __init__(self, checkpoint, dtype="float32"):
        import transformers

        self.classifies, self._has_segments = checkpoint.config.task == "classify", checkpoint.config.num_segments > 0
        kind = transformers.AutoModelForSequenceClassification if self.classifies else transformers.AutoModel
        self._folder, self._model = checkpoint.folder, kind.from_pretrained(checkpoint.folder, dtype=dtype).eval()

    def of_ids(self, token_ids, second_segment=None):
        """A classifier's logits, or the last hidden states."""
        import torch

        segments = np.arange(len(token_ids)) >= (second_segment or len(token_ids))
        options = {"token_type_ids": torch.tensor(segments[None]).long()} if self._has_segments else {}
        with torch.no_grad():
            output = self._model(torch.tensor([list(token_ids)]), **options)
        return (output.logits if self.classifies else output.last_hidden_state)[0].float().numpy()

    def of_request(self, request):
        """What a rank answers for a classifier, or with mean pooling."""
        output = self.of_ids(request.token_ids.tolist(), request.second_segment)
        return output if self.classifies else output.mean(axis=0)

    def of_texts(self, *texts, **options):
        """A padded batch through the checkpoint's own tokenizer: logits or normalised means, and a token count."""
        import torch
        from transformers import AutoTokenizer

        inputs = AutoTokenizer.from_pretrained(self._folder)(*texts, padding=True, return_tensors="pt", **options)
        mask = inputs["attention_mask"][..., None]
        with torch.no_grad():
            output = self._model(**inputs)
        if self.classifies:
            return output.logits[:, 0].numpy(), int(mask.sum())
        return torch.nn.functional.normalize((output.last_hidden_state * mask).sum(1)).numpy(), int(mask.sum())
