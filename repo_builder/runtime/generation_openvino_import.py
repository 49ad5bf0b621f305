"""OpenVINO, imported so that it sends no usage data. Every other file, in the build too, takes it from here.

A plain `import openvino` reports to Intel. All that it reports comes from its conversion tool, which we do not use,
and which it can do without. So that tool is kept from being imported.
"""

import sys

sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino  # noqa: E402
import openvino_genai  # noqa: E402

__all__ = ["openvino", "openvino_genai"]
