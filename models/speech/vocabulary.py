"""The special tokens of a speech model, as its generation_config.json names them."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.speech.spectrogram import FFT_SIZE, HOP, SAMPLE_RATE

ENGLISH = "en"


class GenerationConfig(BaseModel):
    decoder_start_token_id: int
    no_timestamps_token_id: int
    is_multilingual: bool = True
    lang_to_id: dict[str, int] | None = None
    task_to_id: dict[str, int] | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    max_initial_timestamp_index: int | None = None


@dataclass(frozen=True)
class SpeechVocabulary:
    """After the text come: its end, the start, the languages, the tasks, four more, and then the timestamps."""

    start: int
    languages: dict[str, int]
    """The ids by ISO 639 code. A model for English alone has none, and no tasks."""
    tasks: dict[str, int]
    first_timestamp: int
    latest_start: int
    """The last id that the first timestamp of a window may have."""
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]

    @property
    def end_of_text(self) -> int:
        return self.start - 1

    @property
    def no_speech(self) -> int:
        return self.first_timestamp - 2

    def opening(self, context: Sequence[int]) -> list[int]:
        """Returns a prompt up to the start. The `context` is text that the model takes to come before the window."""
        start_of_context = self.first_timestamp - 3
        return [start_of_context, *context, self.start] if context else [self.start]

    def instruction(self, language: str, task: str, has_timestamps: bool) -> list[int]:
        """Returns the rest of the prompt."""
        chosen = [self.languages[language], self.tasks[task]] if self.languages else []
        return chosen if has_timestamps else [*chosen, self.first_timestamp - 1]


def read_speech_vocabulary(checkpoint: Checkpoint) -> SpeechVocabulary | None:
    """Returns None for a model that takes no speech."""
    if (first_timestamp := checkpoint.config.first_timestamp) is None:
        return None
    features = checkpoint.read_json("preprocessor_config.json")
    for key, only in (("sampling_rate", SAMPLE_RATE), ("hop_length", HOP), ("n_fft", FFT_SIZE)):
        if features.get(key, only) != only:
            raise InputError(f"{checkpoint.folder / 'preprocessor_config.json'}: {key} must be {only}.")
    path, fix = (
        checkpoint.folder / "generation_config.json",
        "Copy the file from the model that this one was tuned from.",
    )
    try:
        stated = GenerationConfig.model_validate(checkpoint.read_json(path.name))
    except ValidationError as error:
        raise InputError(f"{path} has no valid '{error.errors()[0]['loc'][0]}'. {fix}") from None
    if stated.is_multilingual and not (stated.lang_to_id and stated.task_to_id):
        raise InputError(f"{path} lacks 'lang_to_id' or 'task_to_id'. {fix}")
    if stated.no_timestamps_token_id != first_timestamp - 1:
        raise InputError(f"{path}: the vocabulary must end with the timestamps, which follow no_timestamps_token_id.")
    languages = stated.lang_to_id if stated.lang_to_id and stated.is_multilingual else {}
    latest = stated.max_initial_timestamp_index
    # transformers lets the model write these in the middle of a transcript, where they mean nothing.
    special = range(stated.decoder_start_token_id, first_timestamp)
    return SpeechVocabulary(
        start=stated.decoder_start_token_id,
        languages={token.strip("<|>"): token_id for token, token_id in languages.items()},
        tasks=stated.task_to_id or {},
        first_timestamp=first_timestamp,
        latest_start=checkpoint.config.vocab_size - 1 if latest is None else first_timestamp + latest,
        suppressed=(*(stated.suppress_tokens or ()), *special),
        suppressed_first=tuple(stated.begin_suppress_tokens or ()),
    )
