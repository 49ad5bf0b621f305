"""A request may name the language that Whisper is to hear. The engines run in this process."""

import copy
import json
from types import SimpleNamespace

import pytest
import tiny_hub
import transformers
from engine_jobs import job_on, started
from hub_services import adapted
from tiny_hub import melody

from repo_builder.backends import ctranslate2, engines
from repo_builder.inspection.services import generation_details
from repo_builder.inspection.services.generation_cases import CaseMaker
from repo_builder.inspection.services.generation_native import Call
from repo_builder.runtime import generation_fields
from repo_builder.runtime.generation import Request
from repo_builder.runtime.generation_recordings import Recordings
from repo_builder.sources.hub.samples import as_file

pytestmark = pytest.mark.unit
SLOW = pytest.mark.slow


def pipeline(generation, seconds=2, **settings):
    tiny_hub.seeded()
    folder = tiny_hub.save_whisper("whisper", seconds=seconds, **generation)
    return transformers.pipeline("automatic-speech-recognition", str(folder), **{"num_beams": 1} | settings)


def prepared(generator, sound, language):
    pieces = []
    replies = SimpleNamespace(send=pieces.append, is_cancelled=lambda: False, pieces=pieces)
    options = generation_fields.read({"sampling_parameters": json.dumps({"language": language})})
    request = Request(as_file(sound, 16000), options, generator.facts, generator.tokenizer, replies)
    request.prepare(generator.extractor)
    return request


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (engines.with_transformers, {}),
        pytest.param(engines.with_transformers, {"num_beams": 2}, marks=SLOW),
        pytest.param(
            engines.with_transformers, {"generate_kwargs": {"language": "de", "task": "translate"}}, marks=SLOW
        ),
        pytest.param(ctranslate2.BACKEND.making.write_files, {"seconds": 30}, marks=SLOW),
    ],
    ids=["transformers", "beams", "built for another", "ctranslate2"],
)
def test_a_clip_or_a_recording_gets_the_native_text_in_its_language(write, settings):
    native = pipeline(tiny_hub.BILINGUAL, **settings)
    generator, job = adapted(native).model, job_on("cpu")
    write(job, copy.deepcopy(generator))  # a converter may take the model apart
    engine = Recordings(started(job, generator), generator.extractor)
    seconds = generator.extractor.chunk_length
    for sound, cutting in ((melody(1.5), {}), (melody(1.5 * seconds), {"chunk_length_s": seconds})):
        texts = {}
        for language in ("en", "de"):
            engine.run([request := prepared(generator, sound, language)])
            texts[language] = request.replies.pieces[0].text
            assert texts[language] == native(sound, language=language, **cutting)["text"]
        assert texts["en"] != texts["de"]
    assert not engine.can_share([prepared(generator, melody(1), language) for language in ("de", None)])


def test_the_gate_has_a_case_for_each_of_two_languages():
    native, sound = pipeline(tiny_hub.BILINGUAL), melody(1.5)
    generator = adapted(native).model
    make_case = generation_details.DetailedCaseMaker(CaseMaker(generator, None, False))
    cases = map(make_case, generation_details.probes(generator, Call(as_file(sound, 16000))))
    expected = {
        json.dumps({"language": code}): native(sound, language=code, max_new_tokens=6)["text"] for code in ("en", "de")
    }
    assert {sent["sampling_parameters"][0].decode(): got["text_output"][0].decode() for sent, got in cases} == expected


@pytest.mark.parametrize(
    ("generation", "words"), [(tiny_hub.BILINGUAL, "Choose from: de, en"), ({}, "a Whisper that knows several")]
)
def test_a_language_that_the_model_lacks_is_refused(generation, words):
    with pytest.raises(ValueError, match=words):
        prepared(adapted(pipeline(generation)).model, melody(1), "fr")
