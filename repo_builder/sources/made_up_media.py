"""Files that are made up, for a model that decodes its input."""

import io
import wave

import numpy as np


def picture(turn: int = 0) -> bytes:
    """A PNG of a gradient, turned by this many degrees."""
    from PIL import Image

    content = io.BytesIO()
    Image.linear_gradient("L").rotate(turn).convert("RGB").save(content, "PNG")
    return content.getvalue()


def sound(pitch: int = 440, rate: int = 16_000) -> bytes:
    """A WAV of a second of one tone."""
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((8000 * np.sin(2 * np.pi * pitch * np.arange(rate) / rate)).astype("<i2").tobytes())
    return content.getvalue()
