"""A LoRA adapter's folder, as PEFT saves it, checked against the model that it is for."""

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.fingerprint import whole_files_digest
from shardline.models.checkpoint.matching import summarise
from shardline.models.checkpoint.reader import tensor_names
from shardline.models.checkpoint.safetensors_file import StoredTensor, read_header
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.registry import find_family
from shardline.models.families.towers.spec import Vision
from shardline.models.hub import ADAPTER_FILES
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.layers import Linear
from shardline.models.nn.network import tower_of
from shardline.models.quantization.stored import STORED_FLOATS
from shardline.models.sharding import ModelShard

CONFIG_FILE, WEIGHTS_FILE = ADAPTER_FILES
TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# These options compute something other than x W + scale x A B.
VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
# Other initialisations, such as PiSSA, change the model's own weights too.
PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LoraDelta:
    """What an adapter adds to one matrix: `scale` x `expand` @ `shrink`."""

    shrink: StoredTensor
    expand: StoredTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.shrink.shape[0]


class Adapter:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.path = folder / WEIGHTS_FILE
        self._options = Checkpoint(folder).read_json(CONFIG_FILE)
        _refuse_variants(folder / CONFIG_FILE, self._options)
        self.deltas: dict[str, LoraDelta] = {}
        """What it adds to each matrix, by the name of the model's tensor."""
        self._config = config
        self._left_out: list[tuple[str, StoredTensor]] = []
        """The lora_B of each matrix that the decoder does not use, after the name of that matrix."""
        family, shapes = find_family(config.architecture), adaptable_shapes(config)
        halves: dict[str, dict[str, StoredTensor]] = {}
        problems = []
        for stored in read_header(self.path):
            module, half = found.groups() if (found := TENSOR_NAME.fullmatch(stored.name)) else (stored.name, "")
            target = family.usual_name(f"{module}.weight")
            if target in shapes:
                halves.setdefault(module, {})[half] = stored
            elif not any(fnmatchcase(target, pattern) for pattern in family.unused_patterns(config)):
                problems.append(f"{stored.name} is not LoRA on a projection that this model can adapt")
            elif half == "B":
                self._left_out.append((target, stored))
        for module, pair in halves.items():
            target = family.usual_name(f"{module}.weight")
            if problem := _mismatch(module, pair, *shapes[target]):
                problems.append(problem)
            else:
                self.deltas[target] = LoraDelta(pair["A"], pair["B"], self._scale(module, pair["A"].shape[0]))
        if problems or not self.deltas:
            raise InputError(f"{folder} cannot adapt this model: {summarise(problems) or 'it changes no layer'}.")

    @property
    def ranks(self) -> dict[str, int]:
        return {name: delta.rank for name, delta in self.deltas.items()}

    def changes_tower(self, vision: Vision) -> bool:
        """Training on text alone leaves a tower's lora_B at zero, which changes nothing."""
        tower = tower_of(vision, Decoder(ModelShard.whole(self._config)))
        names = tensor_names(tower) if tower else ()
        return any(stored.read().any() for target, stored in self._left_out if target in names)

    def check_rank(self, max_rank: int) -> None:
        if (rank := max(self.ranks.values())) > max_rank:
            raise InputError(f"{self.path.parent} has rank {rank}, and lora.max_rank is {max_rank}. Raise that.")

    def _scale(self, module: str, rank: int) -> float:
        try:
            patterns = self._options.get("alpha_pattern") or {}
            own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module))
            alpha = float(next(own, self._options.get("lora_alpha", 8)))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            path = self.path.with_name(CONFIG_FILE)
            raise InputError(f"{path}: lora_alpha or alpha_pattern cannot be read ({error}).") from None
        return alpha / (math.sqrt(rank) if self._options.get("use_rslora") else rank)


def content_digest(folder: Path) -> str:
    """Returns a digest of both of an adapter's files, whole."""
    return whole_files_digest(folder, ADAPTER_FILES)[:32]


def _refuse_variants(path: Path, options: dict[str, Any]) -> None:
    refused = [key for key in VARIANTS if options.get(key)]
    for key, plain in (
        ("peft_type", ("LORA",)),
        ("bias", (None, "none")),
        ("init_lora_weights", PLAIN_INITIALISATIONS),
    ):
        if options.get(key) not in plain:
            refused.append(f"{key} {options.get(key)!r}")
    if refused:
        raise InputError(
            f"{path}: {', '.join(refused)} is not supported. Supported: plain LoRA and rsLoRA. "
            "Merge this adapter into the model, and serve the result as a checkpoint."
        )


def adaptable_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Returns the [out, in] shape of each matrix that an adapter may change, by its name."""
    blocks = Decoder(ModelShard.whole(config)).blocks
    linears = (part for block in blocks for part in block.parts() if isinstance(part, Linear))
    return {source.name: source.full_shape for linear in linears for source in linear.weight.sources}


def _mismatch(module: str, pair: dict[str, StoredTensor], outputs: int, inputs: int) -> str | None:
    if set(pair) != {"A", "B"}:
        return f"{module} has only one of lora_A and lora_B"
    rank = max((1, *pair["A"].shape[:1]))
    for stored, expected in ((pair["A"], (rank, inputs)), (pair["B"], (outputs, rank))):
        if stored.dtype not in STORED_FLOATS:
            return f"{stored.name} is stored as {stored.dtype}, not one of {', '.join(STORED_FLOATS)}"
        if stored.shape != expected:
            return f"{stored.name} has shape {stored.shape}, not {expected}"
    return None
