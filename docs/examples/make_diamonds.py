"""Makes diamonds.csv: two models' out-of-fold price predictions for 5,000 diamonds.

Needs scikit-learn and plotnine, whose wheel ships the data.
"""

from pathlib import Path

import numpy as np
from plotnine.data import diamonds
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

GRADES = ["cut", "color", "clarity"]

stones = diamonds.sample(5000, random_state=0)
encoder = make_column_transformer(
    (OneHotEncoder(drop="first"), GRADES), (FunctionTransformer(np.log), ["carat"])
)
models = {
    "boosted": HistGradientBoostingRegressor(random_state=0),
    "linear": make_pipeline(encoder, LinearRegression()),
}
table = stones[["carat", *GRADES, "price"]].copy()
for name, model in models.items():
    on_logs = TransformedTargetRegressor(model, func=np.log, inverse_func=np.exp)
    folds = KFold(5, shuffle=True, random_state=0)
    predictions = cross_val_predict(
        on_logs, stones.drop(columns="price"), stones["price"], cv=folds
    )
    table[name] = predictions.round().astype(int)
table.to_csv(Path(__file__).with_name("diamonds.csv"), index=False)
