"""A SentenceTransformer, and sentences. The answers should be those of `encode`."""

from sentence_transformers import SentenceTransformer


def get_model():
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")


def get_dataloader():
    return [
        ["The cat sat on the mat."],
        ["Triton serves models.", "Short."],
        ["A much longer sentence about nothing in particular, for variety."],
    ]
