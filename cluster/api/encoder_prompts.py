"""Gives a prompt to the encoder of a model such as T5, whose decoder then starts from one token of its own."""

from collections.abc import Sequence

import numpy as np

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.params.parameters import ModelRequest
from shardline.cluster.api.prompt_length import describe_length
from shardline.cluster.api.route import ApiCall
from shardline.workers.media.items import MediaItem


def encoder_input(call: ApiCall[ModelRequest], token_ids: Sequence[int], param: str, is_returned: bool) -> MediaItem:
    """`is_returned` says whether the request wants its prompt back in any form."""
    if is_returned:
        message = "An encoder-decoder returns no prompt. Leave out 'echo', 'prompt_logprobs' and 'return_token_ids'."
        raise ApiError(400, message, param=param, code="unsupported_parameter")
    if not token_ids:
        raise ApiError(400, f"'{param}' is empty. Give at least one token.", param=param, code="invalid_value")
    if len(token_ids) > (limit := call.model.max_seq_len):
        message = (
            f"This model's maximum context length is {limit} tokens. "
            f"The prompt has {describe_length(len(token_ids), limit)}. Shorten it."
        )
        raise ApiError(400, message, param=param, code="context_length_exceeded")
    call.text.check_token_ids(token_ids, param)
    return MediaItem.of(np.array(token_ids, np.int32), 0, len(token_ids))
