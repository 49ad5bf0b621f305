"""The embedded Triton predates the `torch_aoti` platform, and refuses a config that names it.

So such a model has a second config without it, which Triton reads only when started with that config's name. The
stand-in then knows the package by its file's name.
"""

import copy
from typing import Any

AOTI = "torch_aoti"
EMBEDDED_CONFIG, EMBEDDED_VERSION = "build-repo-embedded", "2.51.0"


def for_embedded(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.platform, config.default_model_filename = "", config.default_model_filename or "model.pt2"
    return config
