"""Decodes an audio file to the samples that a speech model takes. FFmpeg does the work, through PyAV."""

from collections.abc import Iterator
from io import BytesIO
from itertools import accumulate, chain, groupby

import av
import numpy as np
from av.container import InputContainer

from shardline.models.errors import InputError
from shardline.models.speech.spectrogram import SAMPLE_RATE, Samples

FORMATS = "WAV, MP3, FLAC, Ogg, M4A, AAC and WebM"
OPTIONS = {
    "format_whitelist": "wav,mp3,flac,ogg,mov,aac,matroska",
    "protocol_whitelist": "none",
    "codec_whitelist": "mp3float,aac,alac,flac,vorbis,opus",
}
"""No playlist is read, no other file or URL is opened, and no video or cover art is decoded to probe the file."""
RATES = range(1000, 768_001)
"""The resampler's memory grows with the ratio of the rates."""
MOST_SOURCE_RATE = 2 * 192_000
"""This many samples of the source are decoded for each second of the limit, as a small file can hold very many."""
FREE_BAD_PACKETS, PACKETS_PER_BAD_ONE = 2, 200
"""Tags, padding and a last packet that was cut short do not decode, and are skipped. Beyond this a file is damaged."""
MAX_PARTS = 100
NO_AUDIO = "The file holds no audio. Send a recording."


class RecordingTooLong(InputError):
    def __init__(self, max_seconds: float) -> None:
        super().__init__(f"The recording is over this server's limit of {max_seconds:g} s. Send it in parts.")


def decode_recording(file: bytes, max_seconds: float) -> Samples:
    """Returns the first audio stream, in mono. Its length is checked first, and again as it is decoded."""
    samples = bytearray()
    try:
        with _open(file) as container:
            if not 0 < (container.duration or 0) <= max_seconds * av.time_base:
                _check_packets_length(file, max_seconds)
            for frame in _resampled(_within_limits(_decoded(container), max_seconds)):
                samples += _in_mono(frame).data
    except (av.FFmpegError, ValueError, OSError):
        raise InputError(f"The file is damaged, or is not in a supported format. Supported: {FORMATS}.") from None
    if not samples:
        raise InputError(NO_AUDIO)
    return np.frombuffer(samples, np.int16)


def _open(file: bytes) -> InputContainer:
    return av.open(BytesIO(file), "r", container_options=OPTIONS, metadata_errors="ignore")


def _audio_stream(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise InputError(NO_AUDIO)
    return container.streams.audio[0]


def _check_packets_length(file: bytes, max_seconds: float) -> None:
    """Adds up the packets' lengths, without decoding them.

    The length that FFmpeg gives for a file may be many times too great. For AAC and some MP3 it is a guess from the
    first packets' bit rate, and for a part of a live stream it counts from the stream's start.
    """
    with _open(file) as container:
        stream = _audio_stream(container)
        tick_seconds = float(stream.time_base or 0)
        lengths = (tick_seconds * (packet.duration or 0) for packet in container.demux(stream))
        if any(seconds > max_seconds for seconds in accumulate(lengths)):
            raise RecordingTooLong(max_seconds)


def _in_mono(frame: av.AudioFrame) -> Samples:
    channels = np.asarray(frame.to_ndarray(), np.int16).reshape(frame.samples, -1)
    return channels if channels.shape[1] == 1 else channels.mean(axis=1).astype(np.int16)


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """A file that was joined from several may change its rate or its channels, which takes a new resampler.

    FFmpeg mixes down only stereo. It would take a multitrack recording for surround sound and drop the track in the
    subwoofer's place, or fail if it knows no such layout. So more channels are left for `_in_mono` to average.
    """
    parts = groupby(frames, lambda frame: (frame.layout, frame.sample_rate, frame.format.name))
    for number, ((layout, *_), part) in enumerate(parts, 1):
        if number > MAX_PARTS:
            raise InputError(f"The recording changes its rate or its channels over {MAX_PARTS} times. Encode it anew.")
        wanted = layout if layout.nb_channels > 2 else "mono"
        resampler = av.AudioResampler("s16", wanted, SAMPLE_RATE, frame_size=SAMPLE_RATE)
        for frame in chain(part, [None]):
            yield from resampler.resample(frame)


def _within_limits(frames: Iterator[av.AudioFrame], max_seconds: float) -> Iterator[av.AudioFrame]:
    seconds = 0.0
    for frame in frames:
        if (rate := frame.sample_rate) not in RATES:
            raise InputError(f"The recording has {rate:,} samples a second. Use {RATES[0]:,} to {RATES[-1]:,}.")
        samples_per_second = frame.layout.nb_channels * max(rate, SAMPLE_RATE)  # Before or after resampling.
        seconds += frame.samples / rate * max(1, samples_per_second / MOST_SOURCE_RATE)
        if seconds > max_seconds:
            raise RecordingTooLong(max_seconds)
        yield frame


def _decoded(container: InputContainer) -> Iterator[av.AudioFrame]:
    num_bad = 0
    for number, packet in enumerate(container.demux(_audio_stream(container))):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (num_bad := num_bad + 1) > FREE_BAD_PACKETS + number // PACKETS_PER_BAD_ONE:
                raise
