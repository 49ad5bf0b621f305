"""The random forest of the `trees` benchmark, as a model file."""

from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

ROWS, CLASSES = make_classification(5200, 30, n_informative=12, random_state=0)


def get_model():
    return RandomForestClassifier(100, max_depth=12, random_state=0).fit(ROWS[200:], CLASSES[200:])


def get_dataloader():
    return [ROWS[start : start + 8] for start in range(0, 200, 8)]
