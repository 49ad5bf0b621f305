"""Judge what comes with generated text: the prompt's length, the finish reason, log-probabilities and JSON."""

import json

import numpy as np

from repo_builder.accuracy.gate import Gate
from repo_builder.runtime.structure import Arrays

#: How far rounding may move a log-probability, by the model's own type.
_TOLERANCE = {"float16": 0.1, "bfloat16": 0.5}
_TOLERANCE_IN_32_BITS = 2e-3


def fault(gate: Gate, reply: list[Arrays], native: Arrays) -> str | None:
    """Only some cases ask for these. What follows from the tokens is compared only if those are the native ones."""
    if "num_input_tokens" not in native:
        return None
    expected = int(native["num_input_tokens"][0])
    counted = [int(count) for piece in reply for count in piece.get("num_input_tokens", ())]
    if counted != [expected] * len(reply):
        return f"its prompt has {expected} tokens, and it counted {counted}"
    reasons = [reason for piece in reply for reason in piece.get("finish_reason", ())]
    if "json_starts" in native and not _is_json(reply, int(native["json_starts"][0])):
        return "it wrote no JSON, though the request had a schema"
    tokens = [int(token) for piece in reply for token in piece.get("token_ids", ())]
    if tokens != native["token_ids"].tolist():
        return None
    if "finish_reason" in native and reasons != native["finish_reason"].tolist():
        return f"its finish reason should be {native['finish_reason'][0].decode()}"
    if "logprobs" in native:
        return _logprobs_fault(gate, reply, native)
    return None


def _is_json(reply: list[Arrays], start: int) -> bool:
    try:
        json.loads(b"".join(piece["text_output"][0] for piece in reply)[start:])
    except ValueError:
        return False
    return True


def _logprobs_fault(gate: Gate, reply: list[Arrays], native: Arrays) -> str | None:
    steps = [step for piece in reply for text in piece.get("logprobs", ()) for step in json.loads(text)]
    if len(steps) != len(native["logprobs"]):
        return f"it wrote {len(native['logprobs'])} tokens, and gave logprobs for {len(steps)}"
    if gate.lossy:  # a lower precision has other chances
        return None
    tolerance = _TOLERANCE.get(gate.reference.coarsest_float, _TOLERANCE_IN_32_BITS)
    for number, (step, likeliest) in enumerate(zip(steps, native["logprobs"], strict=True)):
        given = [step["logprob"], *(entry["logprob"] for entry in step["top_logprobs"])]
        expected = np.maximum([likeliest[0], *likeliest], -9999)
        if len(given) != len(expected) or not np.allclose(given, expected, rtol=1e-4, atol=tolerance):
            return f"the logprobs of token {number} are {np.round(given, 4)}, and natively {np.round(expected, 4)}"
    return None
