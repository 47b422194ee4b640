"""Cuts a recording into the windows that Whisper reads, and makes the log-mel spectrogram of each."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardline.models.arrays import Floats
from shardline.models.encoder_config import FRAMES_PER_ROW, EncoderConfig

Samples = NDArray[np.int16]
SAMPLE_RATE, HOP, FFT_SIZE = 16_000, 160, 400
SAMPLES_PER_ROW = FRAMES_PER_ROW * HOP
"""This is also the step from one timestamp to the next."""
DECADES = 8
"""The spectrogram reaches this many powers of ten below its loudest bin."""
PAUSE_ROWS = 15
SEARCHED_SHARE = 0.2
"""A window ends at the quietest stretch of PAUSE_ROWS in this last share of its greatest length."""


def cut_at_pauses(samples: Samples, config: EncoderConfig) -> list[range]:
    """Returns the windows. They lie end to end, and none is longer than the encoder's input."""
    windows, start, longest = [], 0, config.max_length * SAMPLES_PER_ROW
    num_rows = max(PAUSE_ROWS, int(SEARCHED_SHARE * config.max_length))
    while len(samples) - start > longest:
        first = start + longest - num_rows * SAMPLES_PER_ROW
        energies = np.square(samples[first : start + longest], dtype=np.float64).reshape(num_rows, -1).sum(axis=1)
        quietest = int(sliding_window_view(energies, PAUSE_ROWS).sum(axis=1).argmin())
        windows.append(range(start, start := first + (quietest + PAUSE_ROWS // 2) * SAMPLES_PER_ROW))
    return [*windows, range(start, len(samples))]


def log_mel(samples: Samples, config: EncoderConfig) -> Floats:
    """Returns [frames, bins] of one window, which is padded with silence."""
    num_frames, num_bins = config.spectrogram_shape
    signal = np.pad(samples * np.float32(2**-15), (0, num_frames * HOP - len(samples)))
    frames = sliding_window_view(np.pad(signal, FFT_SIZE // 2, "reflect"), FFT_SIZE)[::HOP][:num_frames]
    spectrum = np.fft.rfft(frames * np.hanning(FFT_SIZE + 1)[:-1].astype(np.float32))
    decades = np.log10(np.maximum(np.square(np.abs(spectrum)) @ _mel_filters(num_bins), 1e-10))
    return np.asarray(np.maximum(decades, decades.max() - DECADES) / 4 + 1, np.float32)


@cache
def _mel_filters(num_bins: int) -> Floats:
    """Returns [frequencies, bins]: triangles of equal area, on Slaney's scale.

    That scale has 15 even steps up to 1 kHz, and from there on 27 for each factor of 6.4.
    """
    mels = np.linspace(0, 15 + 27 * np.emath.logn(6.4, SAMPLE_RATE / 2 / 1000), num_bins + 2)
    edges = 1000 * np.where(mels < 15, mels / 15, 6.4 ** ((mels - 15) / 27))
    frequencies = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)
    filters = [np.interp(frequencies, each, (0, 2 / np.ptp(each), 0)) for each in sliding_window_view(edges, 3)]
    return np.stack(filters, axis=1, dtype=np.float32)
