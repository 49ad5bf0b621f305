"""A scikit-learn Pipeline on a DataFrame with a text column."""

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

rng = np.random.default_rng(0)
df = pd.DataFrame(
    {
        "age": rng.integers(18, 80, 200),
        "income": rng.normal(5e4, 1e4, 200),
        "city": rng.choice(["Oslo", "Lima", "Pune"], 200),
    }
)
y = np.where((df.age > 40) ^ (df.city == "Lima"), "churn", "stay")


def get_model():
    columns = ColumnTransformer(
        [("n", StandardScaler(), ["age", "income"]), ("c", OneHotEncoder(handle_unknown="ignore"), ["city"])]
    )
    return Pipeline([("columns", columns), ("forest", RandomForestClassifier(30, random_state=0))]).fit(df, y)


def get_dataloader():
    return [df.iloc[i : i + 4] for i in range(0, 64, 4)]
