"""Makes txhousing.csv from the data in plotnine's wheel."""

from pathlib import Path

import pandas as pd
from plotnine.data import txhousing

recent = txhousing[txhousing["year"] >= 2012]
month = pd.to_datetime(recent[["year", "month"]].assign(day=1))
table = recent.assign(month=month).astype({"sales": "Int64"})[["city", "month", "sales"]]
table.to_csv(Path(__file__).with_name("txhousing.csv"), index=False)
