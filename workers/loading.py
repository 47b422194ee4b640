"""Opens the files of one rank's share of a model, fetching those that its node lacks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.draft_files import draft_files, draft_tensors
from shardline.models.checkpoint.reader import WeightReader, tensor_names
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.hub import fetch_draft, fetch_weights, hub_commit, missing_files, open_adapter
from shardline.models.lora.peft import Adapter, adaptable_shapes
from shardline.models.lora.reader import adapter_digests
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.draft_heads import Eagle3Head
from shardline.models.nn.lora import Lora
from shardline.models.nn.network import Network, check_every_weight_is_read, network_of, tower_of
from shardline.models.nn.tower import Tower
from shardline.models.quantization.policy import expected_formats, round_draft_logits
from shardline.models.sharding import ModelShard, RankMapping
from shardline.workers.settings import ReplicaSettings

Digests = dict[str, str]
"""What identifies a rank's weights, by name. They are taken at start, as the files may be replaced later."""


def open_adapters(settings: ReplicaSettings, config: ModelConfig) -> dict[str, Adapter]:
    """Returns the adapters that are loaded at start, by name, in the order of their slots."""
    return {each.name: Adapter(open_adapter(each.checkpoint, each.revision), config) for each in settings.adapters}


def open_decoder(
    settings: ReplicaSettings,
    checkpoint: Checkpoint,
    mapping: RankMapping,
    progress: Callable[[str], None],
    adapters: Mapping[str, Adapter] | None = None,
) -> tuple[Decoder, WeightReader | None, Digests]:
    """A caller that will read the `adapters` has opened them already."""
    config = checkpoint.config
    adapters = adapters or open_adapters(settings, config)
    ranks = [adapter.ranks for adapter in adapters.values()]
    if settings.lora:
        ranks = [dict.fromkeys(adaptable_shapes(config), settings.lora.max_rank)] * settings.lora.max_loaded
    decoder = Decoder(ModelShard.of(config, mapping), Lora(ranks))
    tower = tower_of(checkpoint.vision, decoder)
    draft_digests = _open_draft(settings, checkpoint, decoder, progress)
    reader, digests = open_weights(settings, decoder, progress, tensor_names(tower) if tower else ())
    stored_formats = expected_formats(checkpoint.quantization)
    if reader and settings.loads_weights:
        _share_copies(decoder, reader)
        stored_formats = reader.quantized_format
    if settings.rounds_draft_logits:
        round_draft_logits(decoder, stored_formats)
    return decoder, reader, digests | draft_digests | adapter_digests(adapters)


def _open_draft(
    settings: ReplicaSettings, checkpoint: Checkpoint, decoder: Decoder, progress: Callable[[str], None]
) -> Digests:
    """Fetches an EAGLE-3 draft for a rank that runs one. Only its files tell which tables it has."""
    if not isinstance(head := decoder.draft_head, Eagle3Head) or settings.random_weights:
        return {}
    asked, draft = settings.speculation, checkpoint.draft_head
    assert asked and asked.draft and isinstance(draft, Checkpoint)
    if settings.loads_weights:
        fetch_draft(asked.draft, draft, progress)
    commit = hub_commit(asked.draft, asked.draft_revision)
    if settings.loads_weights or draft_files(draft) or not commit:
        head.choose_tables({name.rpartition(".")[0] for name in draft_tensors(draft)})
    return {"the draft's Hub commit": commit} if commit else {}


def _share_copies(decoder: Decoder, reader: WeightReader) -> None:
    """Keeps one of two tables that are stored alike."""
    if (head := decoder.draft_head) and head.own_embedding and reader.are_copies(head.own_embedding, decoder.embedding):
        head.own_embedding = None
    if reader.are_copies(decoder.embedding, decoder.head):
        decoder.head = decoder.embedding


def open_tower(
    settings: ReplicaSettings, checkpoint: Checkpoint, decoder: Decoder
) -> tuple[Tower | None, WeightReader | None, Digests]:
    """Returns the tower that a rank runs, if any. `open_decoder` has fetched its files."""
    if (tower := tower_of(checkpoint.vision, decoder)) is None:
        return None, None, {}
    try:
        reader = None if settings.random_weights else WeightReader(checkpoint, tower)
    except InputError as error:
        raise InputError(f"{error} To serve the model without its tower, set images to false.") from None
    return tower, reader, {"the scaling of pixels": repr(tower.vision.patches), **(reader.digests() if reader else {})}


def networks_of(checkpoint: Checkpoint, mapping: RankMapping) -> list[Network]:
    """Returns a rank's share of the model, and then the tower if the rank runs one."""
    network = network_of(ModelShard.of(checkpoint.config, mapping))
    tower = tower_of(checkpoint.vision, network)
    return [network, tower] if tower else [network]


def open_weights(
    settings: ReplicaSettings, network: Network, progress: Callable[[str], None], also_fetched: Iterable[str] = ()
) -> tuple[WeightReader | None, Digests]:
    """There is no reader for random weights, nor for a precheck on a node that lacks the files."""
    check_every_weight_is_read(network)
    if settings.random_weights:
        return None, {}
    source, revision, names = settings.checkpoint, settings.revision, {*tensor_names(network), *also_fetched}
    checkpoint = settings.open_checkpoint()
    commit = hub_commit(source, revision)
    digests = {"the Hub commit": commit} if commit else {}
    if commit and not settings.loads_weights and missing_files(checkpoint, names):
        return None, digests  # The commit says what a download would bring.
    if settings.loads_weights:  # A bundle's files are then read through for their checksums, which a precheck skips.
        fetched = fetch_weights(source, revision, names, progress, network.shard.mapping, settings.config_overrides)
        checkpoint = replace(fetched, draft_head=checkpoint.draft_head)
    elif isinstance(draft := checkpoint.draft_head, Checkpoint) and not draft_files(draft):
        checkpoint = replace(checkpoint, draft_head=None)  # Its commit stands for it, and the model is still compared.
    reader = WeightReader(checkpoint, network)
    return reader, digests | reader.digests()
