"""The table of a fit's seasonal terms."""

import numpy as np
import polars as pl

from polylsq._core.dataset import Batch, Metadata
from polylsq._output.model_fields import get_seasonality_fields
from polylsq._output.tables import build_series_columns, join_columns
from polylsq._regression.solving import Solution


def build_seasonality_table(solution: Solution, metadata: Metadata, batch: Batch) -> pl.DataFrame:
    """A row for each series and harmonic. A period of times is given by its name."""
    labels, statistics = get_seasonality_fields(solution, metadata)
    columns = {name: np.tile(values, solution.series_count) for name, values in labels.items()}
    columns |= {name: values.reshape(-1) for name, values in statistics.items()}
    series = np.arange(solution.series_count).repeat(len(labels["harmonic"]))
    return join_columns(build_series_columns(batch, series), pl.DataFrame(columns))
