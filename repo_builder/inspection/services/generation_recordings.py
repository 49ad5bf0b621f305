"""The gate's audio for Whisper. Recordings take long, so few cases are one, and none is of more than a few chunks."""

import io
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from repo_builder.interfaces import TextGenerator
from repo_builder.runtime.generation_facts import waveform

_CHUNKS = 2.2  # the length of the longest case. With their overlap, that makes three.


def opening(generator: TextGenerator, content: bytes) -> bytes:
    """A sample as it is, or as much of a recording as the model hears at once."""
    extractor = generator.extractor
    if not extractor or not generator.facts.is_long(extractor, content):
        return content
    return _as_file(waveform(extractor, content)[: generator.facts.heard_at_once(extractor)], extractor.sampling_rate)


def recordings(generator: TextGenerator, samples: Sequence[bytes]) -> Iterator[tuple[str, bytes]]:
    """Each with its title."""
    extractor = generator.extractor
    assert extractor
    rate = extractor.sampling_rate
    at_once = generator.facts.heard_at_once(extractor)
    sound = np.concatenate([waveform(extractor, content) for content in samples[:8]])
    yield "the samples end to end, as a recording", _as_file(np.resize(sound, int(_CHUNKS * at_once)), rate)
    yield (
        "a recording that is just too long to hear at once",
        _as_file(np.resize(sound[::-1], at_once + rate // 10), rate),
    )


def _as_file(sound: NDArray[np.float32], rate: int) -> bytes:
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, sound, rate, format="WAV")
    return file.getvalue()
