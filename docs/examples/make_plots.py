"""Makes ../plots.png from diamonds.csv."""

from pathlib import Path

import pandas as pd
from matplotlib import pyplot

import frame_metrics as fm

here, models = Path(__file__).parent, ["boosted", "linear"]
plot = fm.regmetrics(pd.read_csv(here / "diamonds.csv")).plot
figure, axes = pyplot.subplots(2, 3, figsize=(12, 7.6), layout="constrained")
plot.parity("price", "boosted", ax=axes[0, 0])
plot.calibration("price", models, ax=axes[0, 1])
plot.taylor("price", models, ax=axes[0, 2])
plot.by("price", models, by="carat", metric="mape", ax=axes[1, 0])
plot.residuals("price", models, ax=axes[1, 1])
plot.tolerance("price", models, ax=axes[1, 2])
figure.savefig(here.parent / "plots.png", dpi=90)
