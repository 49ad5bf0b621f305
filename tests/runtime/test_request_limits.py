"""A request that is past a limit is refused from its lengths and headers, with nothing decoded."""

import io
import struct
import zlib
from dataclasses import fields
from unittest import mock

import numpy as np
import pytest
import soundfile
import transformers
from helpers import ROOT
from PIL import Image, ImageFile

from repo_builder.options import LimitOptions, options_of
from repo_builder.options.values import flag
from repo_builder.runtime import request_limits
from repo_builder.runtime.hub_stages import decoded_audio
from repo_builder.runtime.request_limits import Content, PastLimit, RequestCheck, RequestLimits
from repo_builder.sources.hub import contents

pytestmark = pytest.mark.unit
RESNET = Content("image", shortest_edge=256)


def check(content, *strings, is_task=True, **limits):
    checker = RequestCheck(RequestLimits(**LimitOptions(**limits).request_limits), {"x": content}, is_task)
    return checker({"x": np.array(strings, object)})["x"].tolist()


def picture(width, height, kind="PNG", **settings):
    file = io.BytesIO()
    Image.new("L", (width, height)).save(file, kind, **settings)
    return file.getvalue()


def claiming(width, height):
    """A PNG file whose header has this size."""
    file = picture(1, 1)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def clip(frames, rate, channels=1, kind="WAV"):
    file = io.BytesIO()
    soundfile.write(file, np.zeros((frames, channels), np.int16), rate, format=kind)
    return file.getvalue()


def gif_claiming(width, height):
    """Its first frame is that large, and is to be cleared afterwards, for which Pillow makes a canvas at once."""
    screen = b"GIF89a" + struct.pack("<HHBBB", 1, 1, 0, 0, 0)
    return screen + b"!\xf9\x04\x08\0\0\0\0," + struct.pack("<HHHHB", 0, 0, width, height, 0) + b"\x02\x02D\x01\0;"


FILES = {
    "thin": (RESNET, picture(1, 4000), "1 by 4000, of which .* 262144000 pixels.* --max-resized-pixels"),
    "flat": (RESNET, picture(4000, 1), "--max-resized-pixels"),
    "not resized": (Content("image", keeps_size=True), claiming(3000, 3000), "--max-resized-pixels"),
    "large": (RESNET, claiming(8000, 8000), "the limit is 61000000.* --max-image-pixels"),
    "past Pillow's limit": (RESNET, claiming(60_000, 60_000), "--max-image-pixels"),
    "a large frame": (RESNET, gif_claiming(12_000, 12_000), "--max-image-pixels"),
    "tall": (Content("image"), claiming(1, 50_000_000), "--max-image-side"),
    "long": (Content("audio"), clip(121 * 8000, 8000, kind="FLAC"), r"121\.0 s, and the limit is 120.*-audio-seconds"),
    "slow": (Content("audio"), clip(50_000, 1), "--max-audio-seconds"),
    "fast": (Content("audio"), clip(10, 100_000_000), "--max-audio-rate"),
    "wide": (Content("audio"), clip(10, 16_000, channels=255), "255 channels .* --max-audio-rate"),
}


@pytest.mark.parametrize("case", FILES)
def test_a_file_past_a_limit_is_refused_by_its_header(case):
    content, file, words = FILES[case]
    never = mock.Mock(side_effect=AssertionError("it was decoded"))
    Image.init()  # one of its plugins makes an image as it is imported
    pillows_limit = Image.MAX_IMAGE_PIXELS
    with (
        mock.patch.object(ImageFile.ImageFile, "load", never),
        mock.patch.multiple(Image.core, new=never, fill=never),
        mock.patch.object(soundfile.SoundFile, "read", never),
        pytest.raises(PastLimit, match=words),
    ):
        check(content, file)
    assert pillows_limit == Image.MAX_IMAGE_PIXELS


def test_what_users_bring_is_let_through():
    frames = [Image.new("L", (20, 20), shade) for shade in range(50)]
    images = [claiming(9504, 6336), picture(240, 9600), picture(20, 20, "GIF", save_all=True, append_images=frames)]
    images += [picture(30, 20, kind) for kind in ("JPEG", "WEBP", "BMP", "TIFF")]
    assert check(RESNET, *images) == images
    clips = [clip(100, 192_000, 2), clip(100, 48_000, 8), clip(120 * 8000, 8000, kind="FLAC")]
    assert check(Content("audio"), *clips) == clips
    assert check(Content("audio", is_chunked=True), clip(3600, 1))


def test_a_limit_can_be_raised_and_lowered():
    assert check(RESNET, picture(1, 4000), max_resized_pixels=262_144_000)
    assert check(Content("audio"), clip(500, 1), max_audio_seconds=500)
    assert check(RESNET, picture(9, 11), max_image_pixels=99)
    with pytest.raises(PastLimit, match="100 pixels, and the limit is 99"):
        check(RESNET, picture(10, 10), max_image_pixels=99)


def test_an_icon_is_refused_since_opening_one_decodes_it():
    with pytest.raises(ValueError, match=r"not an image that can be read\. Send one of: JPEG, PNG"):
        check(RESNET, picture(16, 16, "ICO"))


def test_a_header_that_understates_its_length_gets_no_more_decoded():
    file = clip(1_000_000, 16_000, kind="FLAC")
    lying = file[:22] + struct.pack(">I", 800) + file[26:]  # the count of frames, in its STREAMINFO
    assert check(Content("audio"), lying, max_audio_seconds=1)
    assert len(decoded_audio(lying, 16_000)) == 800
    with pytest.raises(PastLimit, match="--max-audio-seconds"):
        check(Content("audio"), file[:22] + bytes(4) + file[26:])  # 0 stands for a length that is not known


@pytest.mark.parametrize(
    ("kind", "strings", "name"),
    [
        ("text", [b"secret" * 200_000], "max_text_bytes"),
        ("text", [b"secret" * 100_000] * 8, "max_request_text_bytes"),
        ("text", [b"secret"] * 1025, "max_request_rows"),
        ("bytes", [b"secret" * 200_000] * 120, "max_request_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_limit_and_quotes_nothing(kind, strings, name):
    with pytest.raises(PastLimit, match=f"the limit is {getattr(LimitOptions, name)}.* {flag(name)}") as raised:
        check(Content(kind), *strings)
    assert "secret" not in str(raised.value)
    assert check(Content(kind), *strings, **{name: 1 << 40}) == strings


def test_a_table_may_have_many_rows():
    assert len(check(Content("text"), *[b"a cell" * 10] * 100_000, is_task=False)) == 100_000


@pytest.mark.parametrize(
    ("family", "settings", "grows"),
    [
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.875}, True),
        ("ConvNext", {"size": {"shortest_edge": 384}}, False),
        ("CLIP", {}, True),
        ("Levit", {}, True),
        ("MobileNetV2", {}, True),
        ("PoolFormer", {}, True),
        ("PoolFormer", {"size": {"height": 32, "width": 32}}, True),
        ("ViT", {}, False),
        ("Detr", {"size": {"shortest_edge": 80, "longest_edge": 130}}, True),
    ],
)
def test_the_size_is_the_one_that_the_processor_makes(family, settings, grows):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    content = contents.of_images(processor)
    made = []
    for size in ((20, 100), (200, 10)):
        with mock.patch.object(Image.Image, "resize", autospec=True, side_effect=Image.Image.resize) as resize:
            processor(images=[Image.new("RGB", size)])
        made.append(tuple(resize.call_args_list[0].args[1]))
        if grows:
            assert content.resized(*size) == pytest.approx(made[-1], abs=1)
    assert grows or (made[0] == made[1] and content.resized(1, 4000) is None)


def test_the_options_the_server_and_the_docs_have_the_same_limits():
    assert [field.name for field in fields(RequestLimits)] == list(options_of(LimitOptions))
    rows = (ROOT / "docs/limits.md").read_text(encoding="utf-8").splitlines()
    for name, default in LimitOptions().request_limits.items():
        (row,) = (row for row in rows if row.startswith(f"| `{flag(name)}` |"))
        assert f"| {default or request_limits.WHOLE_CLIP_SECONDS:,}" in row
    assert f"{request_limits.CHUNKED_CLIP_SECONDS}" in options_of(LimitOptions)["max_audio_seconds"].help
