"""Spellings that Triton 24.10's parser takes and Python's own does not, and some that both refuse."""

import pytest

from repo_builder.errors import UsageError
from repo_builder.triton import fields

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"max_batch_size: 0 max_batch_size: 8", {"max_batch_size": 8}),
        (b"instance_group { kind: KIND_AUTO kind: KIND_CPU }", {"instance_group": [{"kind": "KIND_CPU"}]}),
        (b"input { dims: [ - 1, - # any\n 1, 0x10 ] }", {"input": [{"dims": ["-1", "-1", "16"]}]}),
        (b"input { optional: 0x1 }", {"input": [{"optional": True}]}),
        (b'# caf\xe9 "\nname: "a#b - 0x1"', {"name": "a#b - 0x1"}),
        (b"name: 'caf\xe9 \"a\"'", {"name": 'café "a"'}),
        (rb'name: "caf\303\251\?\\n\n" "\ud83d\ude00"', {"name": "café?\\n\n\U0001f600"}),
        (b"\xef\xbb\xbfmax_batch_size: 0\r\n", {"max_batch_size": 0}),
    ],
)
def test_it_is_read_as_triton_reads_it(text, expected):
    assert fields.from_text(text, "config.pbtxt") == expected


@pytest.mark.parametrize("last", [b"max_batch_size: 8", b"input { dims: [1,] }", b"// a comment", b"\xff"])
def test_a_refusal_names_the_line(last):
    with pytest.raises(UsageError, match="3:"):
        fields.from_text(b"# first\nmax_batch_size: 8\n" + last, "config.pbtxt")
