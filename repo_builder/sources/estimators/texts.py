"""CountVectorizer and TfidfVectorizer as ONNX. skl2onnx's splits words at any letter beyond ASCII."""

from typing import Any

import numpy as np

from repo_builder.interfaces import ConversionError
from repo_builder.sources.sketch import Sketch

_WORD = r"[\pL\pN_]"  # Python's \w, for RE2
_PATTERNS = {r"(?u)\b\w\w+\b": f"{_WORD}{{2,}}", r"(?u)\b\w+\b": f"{_WORD}+", r"\w+": f"{_WORD}+"}


def vectorised(g: Sketch, step: Any, texts: str) -> str:
    """From a column of strings to float64."""
    shortest, longest = step.ngram_range
    if step.analyzer != "word" or step.tokenizer or step.preprocessor or step.strip_accents:
        raise ConversionError(
            "ONNX has no form of this vectoriser's analyzer, tokenizer, preprocessor or strip_accents"
        )
    if step.stop_words and longest > 1:
        raise ConversionError("ONNX cannot drop stop words before it makes n-grams")
    texts = g.Reshape(texts, [-1])
    if step.lowercase:
        texts = g.StringNormalizer(texts, case_change_action="LOWER", is_case_sensitive=1, locale="C.UTF-8")
    pattern = _PATTERNS.get(step.token_pattern, step.token_pattern.removeprefix("(?u)"))
    words = g.Tokenizer(texts, domain="com.microsoft", tokenexp=pattern, mark=1, mincharnum=1, pad_value="\x01")
    grams = sorted(((gram.split(" "), int(index)) for gram, index in step.vocabulary_.items()), key=lambda g: len(g[0]))
    counts = g.TfIdfVectorizer(
        words,
        mode="TF",
        min_gram_length=shortest,
        max_gram_length=longest,
        max_skip_count=0,
        pool_strings=[word for gram, _ in grams for word in gram],
        ngram_counts=[sum(len(gram) for gram, _ in grams if len(gram) < n) for n in range(1, longest + 1)],
        ngram_indexes=[index for _, index in grams],
    )
    value = g.cast(counts, np.float64)
    value = g.Min(value, 1.0) if step.binary else value
    if getattr(step, "sublinear_tf", False):
        value = g.Add(g.Log(g.Max(value, 1.0)), g.Min(value, 1.0))
    if getattr(step, "use_idf", False):
        value = g.Mul(value, step.idf_.astype(np.float64))
    if norm := getattr(step, "norm", None):
        size = g.ReduceSum(g.Mul(value, value) if norm == "l2" else value, [1])
        value = g.Div(value, g.Max(g.Sqrt(size) if norm == "l2" else size, 1e-300))
    return value
