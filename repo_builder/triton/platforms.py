"""The embedded Triton predates the `torch_aoti` platform, and refuses a config that names it.

So such a model has a second config without it, which Triton reads only when started with that config's name. The
stand-in then knows the package by its file's name.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the worker imports this file, and must not have gRPC
    from tritonclient.grpc.model_config_pb2 import ModelConfig

AOTI = "torch_aoti"
EMBEDDED_CONFIG = "build-repo-embedded"
EMBEDDED_VERSION = "2.51.0"


def for_embedded(config: ModelConfig) -> ModelConfig:
    config = copy.deepcopy(config)
    config.platform = ""
    config.default_model_filename = config.default_model_filename or "model.pt2"
    return config
