"""Whisper's recordings are cut and joined as its pipeline does. The engine runs in this process."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import tiny_hub
import transformers
from hub_services import adapted
from tiny_hub import melody

from repo_builder.backends.generation_batches import safe_batches
from repo_builder.errors import UsageError
from repo_builder.runtime import generation_fields, generation_transformers, hub_stages
from repo_builder.runtime.generation import EngineSetup, Request
from repo_builder.runtime.generation_recordings import Recordings
from repo_builder.sources.hub.samples import as_file

pytestmark = pytest.mark.unit
WITH_TIMESTAMPS = {"suppress_tokens": list(range(27, 35))}


class Replies:
    def __init__(self, cancelled=False):
        self.pieces, self.cancelled = [], cancelled
        self.send = self.pieces.append

    def fail(self, message, *, is_invalid):
        self.pieces.append(message)

    def is_cancelled(self):
        return self.cancelled


def pipeline(generation=(), **settings):
    tiny_hub.seeded()
    folder = tiny_hub.save_whisper("model", seconds=2, **dict(generation))
    return transformers.pipeline("automatic-speech-recognition", str(folder), **{"num_beams": 1} | settings)


def sent(generator, sound, cancelled=False, **fields):
    batches = safe_batches(generator, "fp32", "cpu")
    stored = {"config": generator.config, "batches": batches, "tf32": False, "dtype": "auto"}
    stored |= {"trust_code": False, "attention": None}
    setup = EngineSetup(Path.cwd(), stored, generator.facts, generator.tokenizer, {}, None)
    engine = Recordings(generation_transformers.Engine(setup), generator.extractor)
    replies = Replies(cancelled)
    request = Request(
        as_file(sound, 16000), generation_fields.read(fields), generator.facts, generator.tokenizer, replies
    )
    request.prepare(generator.extractor)
    engine.run([request])
    return replies.pieces


@pytest.mark.parametrize(
    ("generation", "settings"),
    [
        ({}, {"chunk_length_s": 2}),
        ({}, {"chunk_length_s": 1.5, "stride_length_s": (0.4, 0.1)}),
        ({}, {"chunk_length_s": 2, "num_beams": 2}),
        (WITH_TIMESTAMPS, {"chunk_length_s": 2, "return_timestamps": True}),
        (WITH_TIMESTAMPS, {"return_timestamps": True}),
        (WITH_TIMESTAMPS | {"return_timestamps": None}, {}),
    ],
    ids=["chunks", "strides", "beams", "chunks with timestamps", "timestamps", "in sequence"],
)
def test_a_recording_gets_its_pipelines_text(generation, settings):
    native = pipeline(generation, **settings)
    generator = adapted(native).model
    for seconds in (2.1, 6):
        sound = melody(seconds)
        (piece,) = sent(generator, sound)
        assert piece.text == native(sound)["text"] != ""


def test_a_model_with_no_way_of_its_own_is_heard_in_chunks():
    native, sound = pipeline(), melody(13)
    want = native(sound, chunk_length_s=2)["text"]
    for given in (native, "model"):
        generator = adapted(given).model
        assert sent(generator, sound)[0].text == want
    stop = want[-3:]
    assert sent(generator, sound, stop=stop, stream=True)[0].text == want.partition(stop)[0]
    assert sent(generator, sound, cancelled=True) == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"chunk_length_s": 3}, "would drop what Whisper cannot hear"),
        ({"chunk_length_s": 2, "stride_length_s": 1}, "leaves nothing of a chunk"),
        ({"return_timestamps": "word"}, "return_timestamps to 'word'"),
    ],
)
def test_what_is_not_served_is_refused(settings, words):
    with pytest.raises(UsageError, match=words):
        adapted(pipeline(**settings))


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3"])
def test_audio_that_is_read_in_blocks_is_as_if_read_whole(kind, monkeypatch):
    monkeypatch.setattr(hub_stages, "_BLOCK", 8000)
    file = io.BytesIO()
    soundfile.write(file, np.stack([melody(2), melody(2, seed=1)], 1), 24000, format=kind)
    whole = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")[0].mean(1)
    np.testing.assert_allclose(hub_stages.decoded_audio(file.getvalue(), 24000), whole, atol=1e-6)
    np.testing.assert_allclose(
        hub_stages.decoded_audio(file.getvalue(), 16000), soxr.resample(whole, 24000, 16000), atol=1e-6
    )
