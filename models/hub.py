"""Turns what the user typed, a folder, a bundle or a Hub id, into a checkpoint on this machine."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from shardline.models.bundle.reading import open_bundle
from shardline.models.checkpoint.checkpoint import ADAPTER_CONFIG_FILE, ADDED_TOKENS_FILE, METADATA_FILES, Checkpoint
from shardline.models.checkpoint.draft_files import draft_file_choices, draft_files
from shardline.models.checkpoint.reader import weight_files
from shardline.models.checkpoint.vision import PROCESSOR_FILES
from shardline.models.checkpoint.weight_files import INDEX_FILE, SINGLE_FILE
from shardline.models.errors import InputError, ShardlineError
from shardline.models.sharding import RankMapping

ADAPTER_FILES = [ADAPTER_CONFIG_FILE, "adapter_model.safetensors"]


def open_checkpoint(source: str, revision: str | None = None) -> Checkpoint:
    """Returns the checkpoint with its config and tokenizer, but not necessarily its weights."""
    folder = _resolve(source, revision, METADATA_FILES)
    bundle = open_bundle(folder)
    if bundle or _is_folder(source):
        return Checkpoint(bundle.checkpoint_folder if bundle else folder, bundle)
    checkpoint = Checkpoint(folder, list_remote_tensors=partial(_list_remote_tensors, source, folder.name))
    # It is fetched only where it counts, since offline a cache that lacks a file which is asked for is refused.
    if (folder / "tokenizer.json").exists() and "added_tokens_decoder" not in checkpoint.read_json(
        "tokenizer_config.json"
    ):
        _download(source, folder.name, ["tokenizer.json", ADDED_TOKENS_FILE])
    if checkpoint.read_json("config.json").keys() & {"vision_config", "num_mel_bins"}:
        # Without them, a model with a tower is served for text and says so, and Whisper has OpenAI's spectrograms.
        with suppress(InputError):
            _download(source, folder.name, list(PROCESSOR_FILES))
    return checkpoint


def open_adapter(source: str, revision: str | None = None) -> Path:
    """Returns the folder of a PEFT adapter, which has both ADAPTER_FILES."""
    folder = _resolve(source, revision, ADAPTER_FILES)
    if missing := [name for name in ADAPTER_FILES if not (folder / name).is_file()]:
        raise InputError(
            f"{source} has no {' and no '.join(missing)}. Give a LoRA adapter that PEFT saved as safetensors; "
            "pickles are never read."
        )
    return folder


def hub_commit(source: str, revision: str | None) -> str | None:
    """Returns the commit that a Hub id and revision stand for at this moment, or None for a folder."""
    # A snapshot's folder is named after its commit.
    return None if _is_folder(source) else open_checkpoint(source, revision).folder.name


def fetch_weights(
    source: str,
    revision: str | None,
    tensor_names: set[str],
    progress: Callable[[str], None],
    mapping: RankMapping | None = None,
    config_overrides: str = "",
) -> Checkpoint:
    """Returns the checkpoint with the files that hold these tensors. One process per node downloads or checks each."""
    checkpoint = replace(open_checkpoint(source, revision), config_overrides=config_overrides)
    for note in checkpoint.notes:
        progress(note)
    if checkpoint.bundle:
        checkpoint.bundle.check_weights(weight_files(checkpoint, tensor_names), progress)
    if _is_folder(source):
        return checkpoint
    commit = checkpoint.folder.name  # Downloading by the commit keeps the weights in step with the config.
    if checkpoint.weight_files().index:
        _download(source, commit, [INDEX_FILE, SINGLE_FILE])  # The single file wins, if the repository has both.
    asked: list[str] = []
    # The files that arrive can show that the index is wrong, and that others are needed.
    while missing := [name for name in missing_files(checkpoint, tensor_names) if name not in asked]:
        if mapping:
            # The ranks of a stage share a node and need the same files, and the Hub's cache locks a file that is being
            # fetched. Each rank begins with a share of its own, so that they do not all wait for the same one.
            own = weight_files(checkpoint, tensor_names)[mapping.tp_rank :: mapping.layout.tp]
            missing.sort(key=lambda name: name not in own)
        for number, name in enumerate(missing, 1):
            progress(f"downloading {name} ({number} of {len(missing)})")
            _download(source, commit, [name])
        asked += missing
    return replace(checkpoint)  # A new one reads its config from the files that are here now.


def fetch_draft(source: str, draft: Checkpoint, progress: Callable[[str], None]) -> None:
    """Brings the weights of an EAGLE-3 draft into its folder. Many repositories hold them twice, in two formats."""
    if _is_folder(source):
        return
    for names in draft_file_choices(draft):
        if not draft_files(draft):
            progress(f"downloading {' and '.join(names)} of the draft")
            _download(source, draft.folder.name, names)


def missing_files(checkpoint: Checkpoint, tensor_names: set[str]) -> list[str]:
    return [name for name in weight_files(checkpoint, tensor_names) if not (checkpoint.folder / name).exists()]


def _is_folder(source: str) -> bool:
    return Path(source).expanduser().is_dir()


@cache
def _list_remote_tensors(repo_id: str, commit: str) -> list[str]:
    """Returns the tensors in the repository's single weight file, from its header, or none if the Hub gives none."""
    from huggingface_hub import parse_safetensors_file_metadata

    try:
        return list(parse_safetensors_file_metadata(repo_id, SINGLE_FILE, revision=commit).tensors)
    except Exception:  # The errors of its HTTP client share no other base. WeightReader catches a wrong guess.
        return []


def _resolve(source: str, revision: str | None, names: list[str]) -> Path:
    """Returns the folder itself, or a Hub snapshot with those of `names` that exist. The first name is the config."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise InputError(f"{source} is a folder, so it has no revision '{revision}'. Leave revision out.")
        return folder.absolute()
    if folder.exists():
        raise InputError(f"{source} is a file. Give the checkpoint's folder, which holds {names[0]}.")
    if source.startswith((".", "/", "~")):
        raise InputError(f"There is no folder {source}.")
    return _download(source, revision, names)


def _download(repo_id: str, revision: str | None, names: list[str]) -> Path:
    """Returns a snapshot that has these files. It uses the user's login, and the cache if the Hub is unreachable."""
    # The library is slow to import, and a folder has no use for it.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    try:
        with disable_progress_bars():
            return Path(snapshot_download(repo_id, revision=revision, allow_patterns=names))
    except errors.GatedRepoError:
        raise InputError(
            f"{repo_id} is gated. Accept its terms on huggingface.co, then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repo_id} has no revision '{revision}'.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repo_id} is neither a folder nor a model on the Hugging Face Hub. "
            "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"{repo_id} is not a folder, is not in the local cache, and could not be fetched from the Hugging Face Hub "
            f"({error.__cause__ or 'offline mode is on'}). Check the name and the connection."
        ) from None
    except OSError as error:
        raise ShardlineError(f"Downloading {repo_id} failed: {error}") from None
