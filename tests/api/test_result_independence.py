"""Results do not depend on the input arrays, the process or the input's library."""

import pickle

import cftime
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from subprocesses import run_python

import polylsq as pls


def create_columns():
    x = np.arange(40.0)
    y = x + np.random.default_rng(3).normal(size=40)
    return x, y, np.linspace(1, 2, 40), np.arange(40) % 2


def run_tracker(x, y):
    tracker = pls.Tracker(1)
    for sample in zip(x, y, strict=True):
        tracker.update(*sample)
    return tracker


RESULT_FACTORIES = {
    "fit": lambda x, y, w, g: pls.fit(x, y, 1, weights=w, by=g),
    "moments": lambda x, y, w, g: pls.moments(x, y, 1, weights=w, by=g),
    "curve": lambda x, y, w, g: pls.fit(x, y, 2).derivative(),
    "predict": lambda x, y, w, g: pls.fit(x, y, 1).predict(x),
    "inverse": lambda x, y, w, g: pls.fit(x, y, 1).inverse(y),
    "integral": lambda x, y, w, g: pls.fit(x, y, 1).integral(w, x),
    "diagnose": lambda x, y, w, g: pls.fit(x, y, 1, by=g).diagnose(x, y, by=g),
    "approximate": lambda x, y, w, g: pls.approximate(x, y, 2),
    "smooth": lambda x, y, w, g: pls.smooth(x, y, window=7, weights=w),
    "smooth by": lambda x, y, w, g: pls.smooth(x, y, window=7, by=g),
    "track": lambda x, y, w, g: pls.track(x, y, weights=w),
    "track by": lambda x, y, w, g: pls.track(x, y, by=g),
    "tracker": lambda x, y, w, g: run_tracker(x, y),
    "tracker's prediction": lambda x, y, w, g: run_tracker(x, y).predict(x),
}
parametrize_results = pytest.mark.parametrize(
    "create_result", RESULT_FACTORIES.values(), ids=RESULT_FACTORIES
)


def describe_result(result):
    members = {name: getattr(result, name) for name in dir(result) if not name.startswith("_")}
    table = members["table"]().rows() if "table" in members else None
    return repr([result, table, [value for value in members.values() if not callable(value)]])


@parametrize_results
def test_mutating_input_does_not_change_result(create_result):
    result = create_result(*(columns := create_columns()))
    for array in columns:
        array[:] = 0
    assert describe_result(result) == describe_result(create_result(*create_columns()))


@parametrize_results
def test_every_result_pickles(create_result):
    assert describe_result(
        pickle.loads(pickle.dumps(create_result(*create_columns())))
    ) == describe_result(create_result(*create_columns()))


def test_pickled_diagnosis_keeps_container_of_y():
    x, y, *_ = create_columns()
    cube = xr.DataArray(np.c_[y, -y], {"x": x, "side": ["a", "b"]}, ("x", "side"))
    diagnosis = pls.fit("x", cube, 1).diagnose("x", cube.T)
    assert diagnosis.residuals.dims == ("side", "x")
    assert pickle.loads(pickle.dumps(diagnosis)).residuals.identical(diagnosis.residuals)


@pytest.mark.parametrize(("library", "frame"), [("pandas", pd.DataFrame), ("pyarrow", pa.table)])
def test_tables_fall_back_to_polars_without_input_library(library, frame):
    x, y, w, _ = create_columns()
    pls.fit("x", ["y", "w"], 1, data=frame({"x": x, "y": y, "w": w})).save("f.polylsq")
    assert not isinstance(pls.load("f.polylsq").table(), pl.DataFrame)
    code = (
        f"import sys; sys.modules['{library}'] = None; import polylsq, polars\n"
        "f = polylsq.load('f.polylsq')\n"
        "tables = f.table(), f.degrees(), f.predict([1]).table(), f.fitted([1, 2])\n"
        "print({type(table) for table in tables} == {polars.DataFrame})"
    )
    assert run_python(code) == "True"


def test_loading_without_cftime_names_install_command():
    pls.fit([cftime.DatetimeNoLeap(2000, 1, day) for day in (1, 2, 3)], [1, 2, 4], 1).save("f")
    code = (
        "import sys; sys.modules['cftime'] = None; import polylsq\n"
        "try: polylsq.load('f')\n"
        "except polylsq.DataError as error: print(error)"
    )
    assert run_python(code).endswith("run: pip install cftime")


def test_help_works_without_optional_dependencies():
    absent = ["cftime", "dask", "openpyxl", "pandas", "pyarrow", "sklearn", "xarray"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import polylsq; help(polylsq)"
    text = run_python(code)
    assert all(f"class {name}" in text or f" {name}(" in text for name in pls.__all__)
