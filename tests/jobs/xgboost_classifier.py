"""An XGBoost classifier. With --method, its bound `predict_proba`."""

import numpy as np
import xgboost

X = np.random.default_rng(0).normal(size=(400, 10)).astype("float32")


def get_model(method: bool = False):
    model = xgboost.XGBClassifier(n_estimators=50, max_depth=4).fit(X, X[:, 0] * X[:, 1] > 0)
    return model.predict_proba if method else model


def get_dataloader():
    return [X[i : i + 4] for i in range(0, 64, 4)]
