"""The shape of an encoder-decoder's encoder. Its width, heads, norms and activation are those of the decoder."""

from dataclasses import dataclass

FRAMES_PER_ROW = 2
"""The second convolution of a speech encoder has this stride."""


@dataclass(frozen=True)
class EncoderConfig:
    num_layers: int
    intermediate_size: int
    max_length: int
    """The most rows that one input has. Speech is padded to exactly this many."""
    num_mel_bins: int = 0
    """It reads a spectrogram with this many bins. With 0 it reads token ids."""
    start_token: int = 0
    """After an input of token ids, the decoder starts from this one."""

    @property
    def reads_speech(self) -> bool:
        return self.num_mel_bins > 0

    @property
    def spectrogram_shape(self) -> tuple[int, int]:
        return FRAMES_PER_ROW * self.max_length, self.num_mel_bins
