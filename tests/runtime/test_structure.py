"""Flatten and rebuild, over random nested structures."""

import dataclasses
import json
import typing

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from repo_builder.inspection.loading import calls
from repo_builder.runtime import structure

pytestmark = pytest.mark.unit


class Pair(typing.NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True)
class Box:
    content: object
    extra: object = None


DTYPES = st.sampled_from(["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
LEAVES = st.one_of(
    ARRAYS,
    ARRAYS.map(lambda array: np.flip(array.T) if array.ndim else array),  # not contiguous
    ARRAYS.map(torch.tensor),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.booleans(),
    st.none(),
)
KEYS = st.sampled_from(["a", "b", "a.b", "0", 0, 1, "", "items", "output__0", "é"])  # their paths can collide
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(KEYS, inner, max_size=3),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner, inner),
    ),
    max_leaves=8,
)


def described(value):
    """A value's types, order and bits, in a form that == compares."""
    if isinstance(value, np.ndarray | torch.Tensor | int | float):
        array = np.asarray(value)
        return type(value), array.dtype, array.shape, array.tobytes()
    items = (
        vars(value) if isinstance(value, Box) else value if isinstance(value, dict) else dict(enumerate(value or ()))
    )
    return type(value), [(key, described(item)) for key, item in items.items()]


def named_tree(value):
    tree = structure.outline(value, "result", {})
    return calls.name_outputs(tree, None, ["a"]), json.loads(json.dumps(tree))  # it travels in the model's config


def rebuilt(tree, flat):
    def leaf(node):
        return structure.from_array(node, flat[node["name"]], as_torch=node["form"] == "torch")

    return structure.rebuild(tree, leaf, {})


@given(VALUES)
def test_rebuilding_undoes_flattening(value):
    names, tree = named_tree(value)
    flat = structure.flatten(tree, value, "result")
    assert list(flat) == names
    assert all(names)
    assert "a" not in names  # an input has it
    assert all(array.ndim and array.flags.c_contiguous for array in flat.values())
    assert described(rebuilt(tree, flat)) == described(value)


@given(VALUES)
def test_flattened_arrays_are_copies(value):
    before = described(value)
    for array in structure.flatten(named_tree(value)[1], value, "result").values():
        array[...] = array == 0
    assert described(value) == before


@given(VALUES, st.lists(KEYS, max_size=3))
def test_what_cannot_be_served_is_named_by_its_path(sibling, keys):
    value = {1j}
    for key in reversed(keys):
        value = {"sibling": sibling, key: value}
    with pytest.raises(structure.StructureError) as raised:
        structure.outline(value, "x", {})
    assert str(raised.value).startswith("x" + "".join(f"[{key!r}]" for key in keys) + " is a set")


@given(VALUES, VALUES)
def test_a_value_with_more_or_fewer_tensors_is_never_flattened(first, other):
    (names, tree), (other_names, _) = named_tree(first), named_tree(other)
    assume(len(names) != len(other_names))
    with pytest.raises(structure.StructureError):
        structure.flatten(tree, other, "x")


def test_a_dataclass_that_the_client_lacks_comes_back_as_a_mapping():
    _, tree = named_tree(Box(1.5))
    value = rebuilt({**tree, "class": "elsewhere:Box"}, {"content": np.array([1.5])})
    assert (value, value.content) == ({"content": 1.5, "extra": None}, 1.5)
