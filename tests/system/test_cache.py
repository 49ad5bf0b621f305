"""The cache's entries, and its limit."""

import os
from pathlib import Path

import pytest
from helpers import write

from repo_builder.system.cache import LIMIT_VARIABLE, Cache

pytestmark = pytest.mark.unit


@pytest.fixture
def cache():
    cache = Cache(Path("cache").absolute(), "a model")
    for key in "abc":
        cache.store(key, {"key": key}, write(f"{key}/file", key * 600_000).parent)
        os.utime(cache._entry(key), (ord(key), ord(key)))
    Path("out").mkdir()
    return cache


def test_a_damaged_entry_or_another_models_is_a_miss(cache):
    assert Cache(cache.folder, "another model").fetch("a") is None
    (cache._entry("a") / "files/file").write_text("damaged")
    assert (cache.fetch("a", Path("out")), list(Path("out").iterdir())) == (None, [])
    assert (cache.fetch("b", Path("out")), Path("out/file").read_text()[0]) == ({"key": "b"}, "b")


def test_the_cache_keeps_what_was_used_last_within_its_limit(cache, monkeypatch):
    cache.fetch("a", Path("out"))
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    cache.trim()
    assert [key for key in "abc" if cache.fetch(key)] == ["a"]
