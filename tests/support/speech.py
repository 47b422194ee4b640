"""Synthesised speech, and files of it."""

import shutil
import subprocess
from functools import cache
from io import BytesIO

import av
import numpy as np
import pytest

from shardline.models.speech.recording import decode_recording
from shardline.models.speech.spectrogram import SAMPLE_RATE

CODECS = {"wav": "pcm_s16le", "mp3": "libmp3lame", "flac": "flac", "ogg": "libopus", "mp4": "aac", "webm": "libopus"}
CODECS["adts"] = "aac"
FIRST, SECOND = "Hello, this is a test of speech recognition.", "Thank you very much for listening."
FRENCH = "Bonjour, je voudrais un café et un verre de vin rouge, s'il vous plaît."


@cache
def spoken(text, voice="en-us"):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    file = subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "--stdout", text], capture_output=True, check=True)
    return decode_recording(file.stdout, 3600)


def silence(seconds):
    return np.zeros(int(seconds * SAMPLE_RATE), np.int16)


def file_of(samples, format="wav", rate=SAMPLE_RATE, layout="mono", **options):
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.sample_rate, frame.pts = SAMPLE_RATE, 0
    with av.open(file := BytesIO(), "w", format, options) as container:
        stream = container.add_stream(CODECS[format], rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
