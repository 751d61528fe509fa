"""The per-cell results of a fit to NetCDF files."""

from typing import Any

from polylsq._api.report import Report
from polylsq._input.netcdf.variables import NetcdfFiles
from polylsq._output.tables import deduplicate_names


def build_residual_dataset(report: Report, files: NetcdfFiles) -> Any:
    """The fitted variables of `files`, with the results of `Report.iter_residuals` shaped as y."""
    fit, diagnosis = report._fit, report.diagnosis
    data = files.read_fitted_variables(fit._metadata, fit._metadata.column_names.x)
    residuals = fit.residuals(data=data)
    fitted = fit.fitted(data=data).transpose(*residuals.dims).assign_attrs(residuals.attrs)
    results = {"fitted": fitted, "residual": residuals}
    if diagnosis and report._is_detailed:
        names = ("leverage", "studentized", "cooks_distance")
        results |= {name: getattr(diagnosis, name) for name in names}
        results["outlier"] = diagnosis.outliers
    data = data.rename(deduplicate_names(list(data.variables), results, "_input"))
    variables = {name: result.variable for name, result in results.items()}
    return data.assign(variables).assign_attrs(files.get_attributes())
