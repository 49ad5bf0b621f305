"""What clients rely on in a model's config: its tensors' names, types and ranks."""

from __future__ import annotations

from typing import Any

from tritonclient.grpc import model_config_pb2

from repo_builder.errors import BuildError, brief
from repo_builder.triton.config import RELEASE_PARAMETER


def release_id(config: Any) -> str | None:
    return config.parameters[RELEASE_PARAMETER].string_value if RELEASE_PARAMETER in config.parameters else None


def changes(old: Any, new: Any) -> str | None:
    """How requests and answers differ between two configs, as a client sees them."""
    found = []
    for side in ("input", "output"):
        before, after = _forms(old, side), _forms(new, side)
        found += [f"{side} {name} is gone" for name in before if name not in after]
        found += [f"{side} {name} is new" for name in after if name not in before]
        found += [
            f"{side} {name} was {form} and is {after[name]}"
            for name, form in before.items()
            if after.get(name, form) != form
        ]
    return brief("; ".join(found)) or None


def refuse_changes(old: Any, new: Any, where: str) -> None:
    if changed := changes(old, new):
        raise BuildError(f"this would break the clients of {where}: {changed}. Pass --force if they are ready for it.")


def _forms(config: Any, side: str) -> dict[str, str]:
    return {
        tensor.name: f"{model_config_pb2.DataType.Name(tensor.data_type).removeprefix('TYPE_')} "
        f"of rank {len(tensor.dims) + bool(config.max_batch_size)}"
        for tensor in getattr(config, side)
    }
