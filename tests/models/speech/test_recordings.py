"""Files become the samples that they hold, and those the spectrogram that transformers makes."""

import struct
import wave
from io import BytesIO
from itertools import pairwise

import numpy as np
import pytest

from shardline.models.encoder_config import EncoderConfig
from shardline.models.errors import InputError
from shardline.models.speech.recording import RecordingTooLong, decode_recording
from shardline.models.speech.segments import split_segments
from shardline.models.speech.spectrogram import SAMPLE_RATE, cut_at_pauses, log_mel
from tests.support.speech import CODECS, file_of, silence

TONE = (8000 * np.sin(2 * np.pi * 440 * np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE)).astype(np.int16)


def encoder(num_mel_bins=80):
    return EncoderConfig(1, 1, 1500, num_mel_bins)


@pytest.mark.parametrize(
    ("format", "rate", "layout"),
    [
        ("wav", 8000, "mono"),
        ("wav", 12_345, "5.1"),
        ("mp3", 44_100, "stereo"),
        ("flac", 96_000, "stereo"),
        ("ogg", 48_000, "mono"),
        ("mp4", 22_050, "stereo"),
        ("webm", 48_000, "stereo"),
        ("adts", 44_100, "mono"),
    ],
)
def test_a_tone_keeps_its_pitch_and_its_length_in_every_format(format, rate, layout):
    samples = decode_recording(file_of(TONE, format, rate, layout), 10)
    assert len(samples) / SAMPLE_RATE == pytest.approx(2, abs=0.1)
    assert np.abs(np.fft.rfft(samples[4000:][:SAMPLE_RATE])).argmax() == 440


@pytest.mark.parametrize("num_tracks", [2, 3, 6, 9, 18])
def test_every_track_of_a_recorder_is_heard_alike(num_tracks):
    """The tracks have the tone in turn."""
    with wave.open(file := BytesIO(), "wb") as writer:
        writer.setparams((num_tracks, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(np.kron(np.eye(num_tracks, dtype=np.int16), TONE[:1000, None]).tobytes())
    expected = np.tile(TONE[:1000], num_tracks) / num_tracks
    np.testing.assert_allclose(decode_recording(file.getvalue(), 10), expected, atol=1)


@pytest.mark.parametrize("format", ["wav", "mp3", "flac", "ogg", "mp4"])
def test_a_damaged_file_is_read_or_refused(format):
    random, whole, refused = np.random.default_rng(0), file_of(TONE[:8000], format), 0
    for case in range(30):
        file = np.frombuffer(whole, np.uint8)[: random.integers(1, 120) if case % 3 == 0 else None].copy()
        file[random.integers(min(len(file), 60) if case % 2 else len(file), size=8)] = random.integers(256, size=8)
        try:
            assert 0 < len(decode_recording(file.tobytes(), 10)) <= 10 * SAMPLE_RATE
        except InputError:
            refused += 1
    assert refused


def test_padding_tags_and_joins_are_not_damage():
    mp3, flac = file_of(TONE, "mp3", 44_100, "stereo"), file_of(TONE, "flac")
    for file, seconds in (
        (mp3 + bytes(5000), 2),
        (mp3 + b"LYRICSBEGIN" + b"la " * 500, 2),
        (mp3 + mp3, 4),
        (mp3 + file_of(TONE, "mp3", 22_050), 4),
        (flac[:-9], 2),
    ):
        assert len(decode_recording(file, 10)) / SAMPLE_RATE == pytest.approx(seconds, abs=0.2)


def test_a_file_that_has_lost_much_of_its_sound_is_refused():
    file = bytearray(file_of(TONE, "mp4"))
    file[2000:6000] = bytes(4000)
    with pytest.raises(InputError, match="damaged"):
        decode_recording(bytes(file), 10)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "tone.mp3").write_bytes(file_of(TONE, "mp3"))
    for playlist in (
        "ffconcat version 1.0\nfile tone.mp3\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{path.as_uri()}\n#EXT-X-ENDLIST\n",
    ):
        with pytest.raises(InputError, match="not in a supported format"):
            decode_recording(playlist.encode(), 10)


@pytest.mark.parametrize(("format", "options"), [*((each, {}) for each in CODECS), ("webm", {"live": "1"})])
def test_a_recording_that_is_too_long_is_refused_before_it_is_decoded(monkeypatch, format, options):
    monkeypatch.delattr("shardline.models.speech.recording._decoded")
    with pytest.raises(RecordingTooLong, match="limit of 1 s"):
        decode_recording(file_of(TONE, format, **options), 1)


def test_a_recording_that_is_longer_than_it_declares_is_refused():
    file = bytearray(file_of(silence(20), "flac"))
    struct.pack_into(">I", file, 22, SAMPLE_RATE)  # This is the low word of STREAMINFO's count.
    with pytest.raises(RecordingTooLong, match="limit of 10 s"):
        decode_recording(bytes(file), 10)


def test_a_recording_that_only_seems_too_long_is_read():
    """The first opens with silence, at a low bit rate. The others start an hour into a live stream."""
    quiet_start = file_of(np.concatenate([silence(6), TONE]), "adts")
    assert len(decode_recording(quiet_start, 10)) / SAMPLE_RATE == pytest.approx(8, abs=0.2)
    for format in ("ogg", "webm"):
        file = file_of(TONE, format, output_ts_offset="3600")
        assert len(decode_recording(file, 10)) / SAMPLE_RATE == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(("num_mel_bins", "seconds"), [(80, 2), (128, 30)])
def test_the_spectrogram_is_that_of_transformers(num_mel_bins, seconds):
    from transformers import WhisperFeatureExtractor

    samples = np.resize(TONE, seconds * SAMPLE_RATE)
    samples += np.random.default_rng(0).integers(-200, 200, len(samples), np.int16)
    [expected] = WhisperFeatureExtractor(num_mel_bins)(samples / 2**15, sampling_rate=SAMPLE_RATE).input_features
    np.testing.assert_allclose(log_mel(samples, encoder(num_mel_bins)), expected.T, atol=2e-4)


def test_windows_cover_an_hour_and_end_in_pauses():
    samples = np.resize(np.concatenate([TONE, TONE, silence(0.4)]), 3600 * SAMPLE_RATE)
    windows = cut_at_pauses(samples, encoder())
    assert (windows[0].start, windows[-1].stop, max(map(len, windows)) <= 30 * SAMPLE_RATE) == (0, len(samples), True)
    for earlier, later in pairwise(windows):
        assert earlier.stop == later.start and not samples[later.start - 1600 : later.start + 1600].any()


@pytest.mark.parametrize(
    ("token_ids", "seconds", "rest"),
    [
        ([100, 1, 200, 250, 2, 1600], [(0, 2), (3, 20)], 0),
        ([100, 1, 200, 200], [(0, 2)], 18),
        ([100, 1, 200, 250, 2], [(0, 2)], 18),
        ([100, 1, 1090, 1090], [(0, 19.8)], 0),
        ([100, 1, 110, 110, 2], [(0, 0.2), (0.2, 20)], 0),
        ([150, 1, 2], [(1, 20)], 0),
    ],
)
def test_a_segment_that_is_left_open_is_read_again_if_that_gains_anything(token_ids, seconds, rest):
    segments, again = split_segments(token_ids, 100, range(SAMPLE_RATE, 21 * SAMPLE_RATE))
    times = [(each.samples.start / SAMPLE_RATE - 1, each.samples.stop / SAMPLE_RATE - 1) for each in segments]
    np.testing.assert_allclose(times, seconds)
    assert len(again) == rest * SAMPLE_RATE
