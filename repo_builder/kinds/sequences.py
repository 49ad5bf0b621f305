"""A model whose state the server keeps between the requests of a sequence."""

import json
from functools import partial

from repo_builder.domain import Signature
from repo_builder.domain.graph import Fields, Generated
from repo_builder.interfaces import Kind
from repo_builder.kinds import batched, sequence_checks
from repo_builder.triton import config

_IDLE_SECONDS = 60  # Triton's own default drops a sequence after one
_OPEN = 512  # sequences for each instance; any more wait until one ends


def kind(signature: Signature) -> Kind:
    return Kind(
        name="sequences",
        scheduling=partial(_scheduling, signature),
        parameters=partial(_parameters, signature),
        requests=partial(sequence_checks.steps_in, signature),
        check_session=sequence_checks.check_session,
    )


def _scheduling(signature: Signature, generated: Generated) -> Fields:
    oldest = {"max_candidate_sequences": max(_OPEN, 2 * generated.max_batch_size), **batched.waiting(generated.serving)}
    batching: Fields = {"max_sequence_idle_microseconds": _IDLE_SECONDS * 10**6, "oldest": oldest}
    if generated.state_keeper == "triton":
        batching["state"] = [_starting_from_zeros(state) for state in _states(signature)]
    return {"sequence_batching": batching}


def _parameters(signature: Signature, generated: Generated) -> dict[str, str]:
    """Code that keeps the state itself finds its list here."""
    if generated.state_keeper == "triton":
        return {}
    return {config.STATE_PARAMETER: json.dumps(_states(signature))}


def _states(signature: Signature) -> list[Fields]:
    """As `sequence_batching` lists them. A sequence has one row."""
    specs = {spec.name: spec for spec in signature.inputs}
    states = []
    for taken, returned in signature.states.items():
        rows, *dims = specs[taken].opt_shape
        if not signature.batched:
            dims.insert(0, 1 if signature.layout["sequence_rows"] else rows)
        data_type = config.data_type(specs[taken].dtype)
        states.append({"input_name": taken, "output_name": returned, "data_type": data_type, "dims": dims})
    return states


def _starting_from_zeros(state: Fields) -> Fields:
    """Without an initial state, a sequence starts from whatever was in memory."""
    zeros = {"name": "zeros", "data_type": state["data_type"], "dims": state["dims"], "zero_data": True}
    return state | {"initial_state": [zeros]}
