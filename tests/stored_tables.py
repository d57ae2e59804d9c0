"""The data of the table fixtures in `stored/`. Changing it breaks those tests."""

import numpy as np
import pandas as pd


def make_table(row_count):
    """Uses integer arithmetic, so that the values are equal on every machine."""
    index = np.arange(row_count)
    first, second, third = (index[:, None] ** 2 * [7919, 104_729, 611_953] % 10_007).T / 10_007
    table = pd.DataFrame({"size": first, "sex": np.where(second < 0.5, "f", "m")})
    table["weight"] = np.where(index % 7 == 3, np.nan, 50 + 30 * third)
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(index**2 % 367, "D")
    table["amount"] = 100 + 10 * first + 3 * (second < 0.5) + third
    table["label"] = np.where(table.amount > 107, "high", "low")
    return table
