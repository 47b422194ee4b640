"""The token counts behind the three penalties, in the form that both backends keep them."""

import numpy as np
from numpy.typing import NDArray

from shardline.workers.plan import Admission

IN_PROMPT = 0x8000
MAX_COUNT = 0x7FFF


def token_counts(admission: Admission, width: int) -> NDArray[np.uint16]:
    """For each id, how often it has been generated, with the top bit set if the prompt holds it."""
    prompt, generated = np.split(admission.history, [admission.prompt_length])
    counts = np.minimum(np.bincount(generated, minlength=width), MAX_COUNT).astype(np.uint16)
    counts[prompt] |= IN_PROMPT
    return counts
