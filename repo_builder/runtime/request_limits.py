"""Refuse a request that would take a server's memory or time from its other clients.

Every check reads only lengths and file headers, so a refusal costs next to nothing. docs/limits.md has the limits.
"""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

    from .hub_texts import LongTexts
    from .structure import Array, Arrays

#: The defaults of --max-audio-seconds. A network's memory grows with the square of the length that it hears at once.
WHOLE_CLIP_SECONDS, CHUNKED_CLIP_SECONDS = 120, 3600
#: Those whose header gives the size that is decoded. An icon, for one, may hold a picture of any other size.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "QOI")
_TILE_WIDTH, _TILE_HEIGHT = 322, 323  # tags of a TIFF file


class PastLimit(ValueError):
    """`fact` says what the request has, and `option` names the limit that this is past."""

    def __init__(self, fact: str, option: str, limit: int) -> None:
        self.flag = "--" + option.replace("_", "-")
        self.cause = f"{fact}, and the limit is {limit}"
        super().__init__(f"{self.cause}. To allow more, build the model with a higher {self.flag}.")


@dataclass(frozen=True)
class RequestLimits:
    """Each field is the option of that name."""

    max_request_bytes: int
    max_request_rows: int
    max_text_bytes: int
    max_request_text_bytes: int
    max_input_tokens: int
    max_labels: int
    max_image_pixels: int
    max_image_side: int
    max_resized_pixels: int
    max_audio_seconds: int | None
    max_audio_rate: int
    max_output_tokens: int
    max_stop_strings: int
    max_stop_bytes: int
    max_waiting_requests: int

    def check(self, option: str, amount: float, fact: str) -> None:
        """`fact` says that the request has this amount."""
        limit = getattr(self, option)
        if amount > limit:
            raise PastLimit(fact, option, limit)


@dataclass(frozen=True)
class Content:
    """What the strings of one input hold."""

    kind: str  # "text", "image", "audio", or "bytes" if only the user's code knows
    #: For an image. A processor scales its shorter side to the first, unless the longer would then pass the second.
    shortest_edge: int | None = None
    longest_edge: int | None = None
    keeps_size: bool = False  # the processor does not resize it at all
    is_chunked: bool = False  # for audio: the model hears it piece by piece
    is_labels: bool = False  # for text: a row has several, and its other texts are tokenised again for each

    def resized(self, width: int, height: int) -> tuple[int, int] | None:
        """The size that the processor makes before it crops. None if no image can make that any larger."""
        if self.keeps_size:
            return width, height
        if not self.shortest_edge:
            return None
        scale = self.shortest_edge / min(width, height)
        if self.longest_edge:
            scale = min(scale, self.longest_edge / max(width, height))
        return round(width * scale), round(height * scale)


@dataclass(frozen=True)
class RequestCheck:
    """For the first Python model that a request reaches."""

    limits: RequestLimits
    contents: Mapping[str, Content]  # by the name of each input that holds strings
    is_task: bool = False  # of a Hugging Face model, where each row becomes large tensors
    long_texts: LongTexts | None = None

    def as_data(self) -> dict[str, object]:
        """For model.py. `long_texts` shares its tokenizer with the stage, so it is pickled with that."""
        contents = {name: asdict(content) for name, content in self.contents.items()}
        return {"limits": asdict(self.limits), "contents": contents, "is_task": self.is_task}

    @classmethod
    def of_data(cls, data: Mapping[str, Any], long_texts: LongTexts | None) -> RequestCheck:
        contents = {name: Content(**content) for name, content in data["contents"].items()}
        return cls(RequestLimits(**data["limits"]), contents, data["is_task"], long_texts)

    def __call__(self, inputs: Arrays) -> Arrays:
        """The inputs, with long texts cut where no answer changes by that. Raises ValueError to refuse them."""
        strings = {name: inputs[name] for name in self.contents if name in inputs}
        if self.is_task:
            rows = max((array.size for array in strings.values()), default=0)
            has_labels = any(self.contents[name].is_labels for name in strings)
            unit = "pairs of a text and a label" if has_labels else "rows"
            self.limits.check("max_request_rows", rows, f"the request has {rows} {unit}")
        size = _total_bytes(strings)
        self.limits.check("max_request_bytes", size, f"the request's strings and files have {size} bytes")

        texts = {name: array for name, array in strings.items() if self.contents[name].kind == "text"}
        texts = self._checked_texts(texts)
        for name, array in strings.items():
            content = self.contents[name]
            if content.kind == "image":
                for file in array.flat:
                    check_image(self.limits, content, name, file)
            elif content.kind == "audio":
                for file in array.flat:
                    check_audio(self.limits, content, name, file)
        return inputs | texts

    def _checked_texts(self, texts: Arrays) -> Arrays:
        if self.long_texts:
            texts = self.long_texts.cut(texts, self.limits.max_text_bytes)
        for name, array in texts.items():
            size = max(map(len, array.flat), default=0)
            self.limits.check("max_text_bytes", size, f"{name} has {size} bytes")
        if self.is_task:
            size = _total_bytes(texts)
            self.limits.check("max_request_text_bytes", size, f"the request's texts have {size} bytes")
        for name in texts:
            if self.contents[name].is_labels:
                _check_labels(self.limits, name, texts)
        if self.long_texts:
            most = self.limits.max_input_tokens
            for name, array in texts.items():
                if any(self.long_texts.gives_over(most, text) for text in array.flat):
                    raise PastLimit(f"{name} has over {most} tokens", "max_input_tokens", most)
        return texts


def _check_labels(limits: RequestLimits, name: str, texts: Arrays) -> None:
    count = texts[name].shape[-1]
    limits.check("max_labels", count, f"{name} has {count} labels")
    size = count * _total_bytes({other: array for other, array in texts.items() if other != name})
    limits.check("max_request_text_bytes", size, f"the request's texts, once for each label, have {size} bytes")


def _total_bytes(strings: Arrays) -> int:
    return sum(sum(map(len, array.flat)) for array in strings.values())


def check_image(limits: RequestLimits, content: Content, name: str, file: bytes) -> None:
    """Only the first frame of a file is ever decoded, so only that one counts."""
    with _header_of_image(limits, name, file) as image:
        width, height = image.size
        tags = getattr(image, "tag_v2", {})
        tile = int(tags.get(_TILE_WIDTH, 0)) * int(tags.get(_TILE_HEIGHT, 0))
    size = f"{name} is {width} by {height}"
    limits.check("max_image_pixels", width * height, f"{size}, which is {width * height} pixels")
    limits.check("max_image_pixels", tile, f"{name} is decoded in tiles of {tile} pixels")
    # Resizing goes one axis at a time, so a thin image is first made as wide as the result, at its full length.
    limits.check("max_image_side", max(width, height), f"{size} pixels")
    if resized := content.resized(width, height):
        pixels = resized[0] * resized[1]
        limits.check("max_resized_pixels", pixels, f"{size}, of which the model's processor would make {pixels} pixels")


@contextlib.contextmanager
def _header_of_image(limits: RequestLimits, name: str, file: bytes) -> Iterator[ImageFile]:
    """Opening a GIF or WebP file allocates its canvas, unless Pillow's own limit forbids that. So that is lowered."""
    from PIL import Image

    Image.init()
    formats = [format_name for format_name in IMAGE_FORMATS if format_name in Image.OPEN]
    pillows_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = limits.max_image_pixels // 2 + 1  # it raises at twice that
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(file), formats=formats)
    except Image.DecompressionBombError:
        most = limits.max_image_pixels
        raise PastLimit(f"{name} has over {most} pixels", "max_image_pixels", most) from None
    except (OSError, ValueError):
        raise ValueError(f"{name} is not an image that can be read. Send one of: {', '.join(formats)}.") from None
    finally:
        Image.MAX_IMAGE_PIXELS = pillows_limit
    with image:
        yield image


def check_audio(limits: RequestLimits, content: Content, name: str, file: bytes) -> None:
    """A header that understates the length gains nothing, since no more frames are decoded than it states."""
    import soundfile

    try:
        header = soundfile.info(io.BytesIO(file))
    except (ValueError, RuntimeError):
        raise ValueError(f"{name} is not a file that can be decoded. Send a WAV, FLAC, OGG or MP3 file.") from None
    rate = header.samplerate * header.channels
    channels = f"{name} has {header.channels} channels at {header.samplerate} Hz"
    limits.check("max_audio_rate", rate, f"{channels}, which is {rate} samples a second")
    usual = CHUNKED_CLIP_SECONDS if content.is_chunked else WHOLE_CLIP_SECONDS
    most = limits.max_audio_seconds or usual
    if header.duration > most:
        raise PastLimit(f"{name} has {header.duration:.1f} s", "max_audio_seconds", most)


def check_stops(limits: RequestLimits, stops: Sequence[bytes] | Array) -> None:
    limits.check("max_stop_strings", len(stops), f"stop has {len(stops)} strings")
    size = max(map(len, stops), default=0)
    limits.check("max_stop_bytes", size, f"a stop string has {size} bytes")
