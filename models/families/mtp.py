"""The multi-token-prediction head that some checkpoints hold beside their model."""

from collections.abc import Collection
from dataclasses import replace

from shardline.models.config import DraftHeadConfig, ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.registry import find_family

COUNT_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")
OTHER_METHODS = "Use another method: lookup, draft or eagle3."


def read_mtp(config: ModelConfig, raw: RawConfig, tensors: Collection[str]) -> DraftHeadConfig:
    """Returns a head whose layer is like the model's layers of attention. Of several heads, the first serves each pass.

    `tensors` names all that the checkpoint holds, and is empty for a folder without weights. They tell more than the
    config does, since fine-tuning and quantising often drop the head and keep its key.
    """
    family, layer = find_family(config.architecture), config.num_layers
    if (names := family.names.mtp) is None or config.task != "generate":
        raise InputError(f"Shardline runs no MTP head for {config.architecture}. {OTHER_METHODS}")
    norm = f"{names.hidden_norm.format(layer)}.weight"
    if tensors and norm not in map(family.usual_name, tensors):
        raise InputError(f"The checkpoint holds no MTP head, as it lacks {norm}. {OTHER_METHODS}")
    if not tensors and (key := next((key for key in COUNT_KEYS if not raw.count(key, 1)), None)):
        raise InputError(f"The model has no MTP head, as {key} is 0 in config.json. {OTHER_METHODS}")
    raw.forbid("mtp_use_dedicated_embeddings")
    experts = config.experts and replace(config.experts, layers=(layer,))
    model = replace(config, num_layers=layer + 1, experts=experts, delta_net=None, ngram_tables=())
    return DraftHeadConfig("mtp", model, config.vocab_size, norms_output=config.streams is None)
