"""The weight files of an EAGLE-3 draft. Those of its authors, and many since, exist only as PyTorch's files."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from shardline.models.arrays import Ints
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.matching import StoredWeight, match_source, summarise, unexpected_tensors
from shardline.models.checkpoint.safetensors_file import StoredTensor, read_header, refuse_broken_link
from shardline.models.checkpoint.torch_file import read_torch_header
from shardline.models.checkpoint.weight_files import SINGLE_FILE
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families import eagle3
from shardline.models.nn.weights import Source

TORCH_FILE = "pytorch_model.bin"


class StoredDraft(NamedTuple):
    weights: dict[str, StoredWeight]
    token_ids: Ints | None
    """The token of each of its logits, if it has fewer than the model."""


def draft_file_choices(draft: Checkpoint) -> list[list[str]]:
    """Returns the sets of files that may hold the weights, in the order in which they are preferred."""
    shards = sorted(set(draft.read_index().values()))
    return [each for each in ([SINGLE_FILE], shards, [TORCH_FILE]) if each]


def draft_files(draft: Checkpoint) -> list[str]:
    """Returns the first of those sets that the folder has in full, or else no files."""
    choices = draft_file_choices(draft)
    return next((names for names in choices if all((draft.folder / name).exists() for name in names)), [])


def draft_tensors(draft: Checkpoint) -> dict[str, StoredTensor]:
    """Returns the draft's tensors by their usual names."""
    if not (files := draft_files(draft)):
        for name in chain(*draft_file_choices(draft)):
            refuse_broken_link(draft.folder / name)
        raise InputError(
            f"The draft in {draft.folder} lacks its weights. It needs {SINGLE_FILE}, an index with all of its shards, "
            f"or {TORCH_FILE}."
        )
    headers = ((read_torch_header if name == TORCH_FILE else read_header)(draft.folder / name) for name in files)
    return {eagle3.usual_name(each.name): each for header in headers for each in header}


def match_draft(draft: Checkpoint, config: ModelConfig, sources: Sequence[Source]) -> StoredDraft:
    """Finds the sources of a model's draft head. It checks that no tensor is missing, misshapen or left over."""
    found, declaration = draft_tensors(draft), draft.quantization
    weights = {source.name: match_source(source, declaration, found, 0) for source in sources}
    left_over = unexpected_tensors(found, set(weights), (eagle3.TOKEN_OFFSETS, *eagle3.UNUSED), declaration)
    mismatches = [problem for stored in weights.values() for problem in stored.problems]
    if problems := [*mismatches, *(f"{found[name].name} is left over" for name in left_over)]:
        raise InputError(f"The draft in {draft.folder} does not match its config.json: {summarise(problems)}.")
    return StoredDraft(weights, _token_ids(draft, config, found))


def _token_ids(draft: Checkpoint, config: ModelConfig, found: Mapping[str, StoredTensor]) -> Ints | None:
    assert config.draft_head is not None
    if (count := config.draft_head.vocab_size) == config.vocab_size:
        return None
    offsets = found.get(eagle3.TOKEN_OFFSETS)
    if offsets and offsets.shape == (count,) and offsets.dtype in ("I64", "I32"):
        token_ids = np.arange(count) + offsets.read()
        if token_ids.min() >= 0 and token_ids.max() < config.vocab_size:
            return np.asarray(token_ids, np.int32)
    raise InputError(
        f"The draft in {draft.folder} guesses among {count} of the model's {config.vocab_size} tokens, and needs a "
        f"tensor d2t of {count} integers that says which. Export the draft again with it."
    )
