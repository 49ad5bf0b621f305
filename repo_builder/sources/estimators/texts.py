"""CountVectorizer, TfidfVectorizer and TfidfTransformer as ONNX."""

import numpy as np

from repo_builder.runtime import frames
from repo_builder.sources.estimators import folding, parts, token_patterns
from repo_builder.sources.estimators.allowed import unknown
from repo_builder.sources.estimators.columns import (
    Column,
    DType,
    bounded,
    bounded_like,
    columns_of,
    float_type,
    looked_up,
    matrix,
    refuse,
)
from repo_builder.sources.estimators.parts import Step
from repo_builder.sources.estimators.token_patterns import Translation
from repo_builder.sources.sketch import Sketch

# The words of the vocabulary are numbered from 1.
_OTHER_WORD = 0
_STOP_WORD = -1
_ENDS = ("\x01", "\x02", "\x03")  # the tokenizer's padding, and its marks around each text


def vectorised(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    (column,) = columns
    if column.form.gap or column.form.cells:
        raise unknown(f"{parts.kind_of(step)} on a column that is not plain text")
    texts = g.Reshape(matrix(g, columns, object), [-1])
    is_marked = g.RegexFullMatch(texts, pattern=f"(?s){frames.MARK}.*")
    refuse(g, is_marked, f"{parts.kind_of(step)} takes only strings")
    translation = token_patterns.translate(step.token_pattern)
    texts = folding.folded(g, step, texts, translation)
    settings = {"tokenexp": translation.pattern, "mark": 1, "mincharnum": 1, "pad_value": _ENDS[0]}
    counts = _counted(g, step, g.Tokenizer(texts, domain="com.microsoft", **settings), translation)
    dtype = np.dtype(np.float32 if step.dtype == np.float32 else np.float64)
    if step.binary:
        counts = g.Min(counts, np.float32(1))
    result = bounded(columns_of(g.cast(counts, dtype), len(step.vocabulary_), dtype))
    if parts.kind_of(step) == "TfidfVectorizer":
        return weighted(g, step, result)
    return result


def _counted(g: Sketch, step: Step, tokens: str, translation: Translation) -> str:
    shortest, longest = step.ngram_range
    if longest > 1 and translation.takes_spaces:
        raise unknown("n-grams of tokens that may hold a space")
    grams = [(term.split(" ") if longest > 1 else [term], int(index)) for term, index in step.vocabulary_.items()]
    grams.sort(key=lambda pair: len(pair[0]))
    if any(not shortest <= len(gram) <= longest or not set(gram).isdisjoint(_ENDS) for gram, _ in grams):
        raise unknown(f"{parts.kind_of(step)} with a term in its vocabulary that it can never count")
    words = dict.fromkeys(word for gram, _ in grams for word in gram)
    numbers = {word: number for number, word in enumerate(words, 1)}
    stop_words = dict.fromkeys(sorted(step.get_stop_words() or ()), _STOP_WORD)
    table = {translation.wrap(word): number for word, number in (numbers | stop_words).items()}
    numbered = looked_up(g, tokens, table, _OTHER_WORD)
    if stop_words and longest > 1:
        numbered = _without_stop_words(g, numbered)
    return g.TfIdfVectorizer(
        numbered,
        mode="TF",
        min_gram_length=shortest,
        max_gram_length=longest,
        max_skip_count=0,
        pool_int64s=[numbers[word] for gram, _ in grams for word in gram],
        ngram_counts=[sum(len(gram) for gram, _ in grams if len(gram) < n) for n in range(1, longest + 1)],
        ngram_indexes=[index for _, index in grams],
    )


def _without_stop_words(g: Sketch, words: str) -> str:
    """The words around one become neighbours. Stop words all land on place 0, as a word that counts for nothing."""
    is_kept = g.cast(g.Not(g.Equal(words, _STOP_WORD)), np.int64)
    places = g.Mul(g.CumSum(is_kept, np.int64(1)), is_kept)
    return g.ScatterElements(g.Pad(g.Mul(words, 0), [0, 0, 0, 1]), places, g.Mul(words, is_kept), axis=1)


def weighted(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    dtype = float_type(columns)
    value = matrix(g, columns, dtype)
    zero = dtype.type(0)
    one = dtype.type(1)
    if step.sublinear_tf:
        is_zero = g.Equal(value, zero)
        value = g.Where(is_zero, zero, g.Add(g.Log(g.Where(is_zero, one, value)), one))
    if step.use_idf:
        value = g.Mul(value, step.idf_.astype(dtype))
    if step.norm:
        value = with_norm(g, value, step.norm, dtype)
    return bounded_like(columns_of(value, len(columns), dtype, rounded_by=parts.kind_of(step)), columns)


def with_norm(g: Sketch, value: str, norm: str, dtype: DType) -> str:
    """A row whose norm is all but zero stays as it is."""
    if norm == "l2":
        size = g.Sqrt(g.ReduceSumSquare(value, [1]))
    elif norm == "l1":
        size = g.ReduceL1(value, [1])
    else:
        size = g.ReduceMax(g.Abs(value), [1])
    return g.Div(value, g.Where(g.Less(size, dtype.type(10 * np.finfo(dtype).eps)), dtype.type(1), size))
