"""`polylsq fit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import polylsq as pls
from polylsq import io
from polylsq.cli import options
from polylsq.cli.calibration import Limits
from polylsq.cli.console import exit_on_error, print_json, print_note
from polylsq.cli.outputs import CommandOutputs
from polylsq.cli.plot import PlotStyle
from polylsq.cli.predict import Prediction
from polylsq.cli.report import Reporting
from polylsq.cli.sequence import FitData


@dataclass(frozen=True)
class Results:
    heading = "Results"

    output: options.Output = None
    residuals: options.Residuals = None
    diagnose: Annotated[
        bool | None,
        options.define_option(
            "--diagnose/--no-diagnose",
            help="Show every check of the residuals, or make none. By default, up to a million "
            "rows are checked, and only warnings are shown.",
        ),
    ] = None
    plot: options.Plot = None
    save: options.Save = None
    json: options.Json = False
    overwrite: options.Overwrite = False


type Section = io.BackCalculation | pls.DetectionLimits | pls.Estimate | io.Unknowns
BackCalculate = Annotated[
    bool,
    options.define_option(help="Report the x that the fit assigns to each row, and its error."),
]


@dataclass(frozen=True)
class Standards:
    heading = Limits.heading

    back_calculate: BackCalculate = False


def fit(
    files: options.Files,
    data: FitData,
    polynomial: options.Polynomial,
    shape: options.Shape,
    estimator: options.Estimator,
    prediction: Prediction,
    standards: Standards,
    limits: Limits,
    reporting: Reporting,
    results: Results,
    plot_style: PlotStyle,
    reading: options.ReadGroup,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Fit a polynomial to two columns of a file, and report it with its uncertainty.

    If the file has exactly two columns of numbers or dates, they are x and y. Coefficients are in
    ascending order of power. With --by or a repeated -y, each group or column has its own fit,
    and -o writes a row for each.

    In a NetCDF file, -x and -y name variables, and each cell of the other dimensions has a fit.

    Saved files among the inputs are merged with the rest, and supply the options not given.
    """
    with exit_on_error(), options.connect_scheduler(scheduler, threads):
        plot_style.validate(results.plot or reporting.report, results.residuals)
        files = io.expand_paths(files)
        tables = {"-o": results.output, "--residuals": results.residuals}
        outputs = CommandOutputs(
            [*files, *reporting.unknown_paths], tables, results.plot, results.json, results.save,
            results.overwrite, reporting.report,
        )  # fmt: skip
        reporting.validate(prediction, limits)
        _check_piece_flags(files, polynomial, shape)
        keywords = data.to_keywords() | options.build_keywords(polynomial, shape, estimator)
        keywords |= {"missing": data.missing, "missing_values": list(data.missing_codes) or None}
        with outputs.lock_saved_file(is_tracker=False):
            inputs = reading.build_file_set(files, for_saving=bool(results.save))
            inputs.caches_rows = bool(results.residuals or results.plot or results.diagnose)
            inputs.caches_rows |= standards.back_calculate or bool(reporting.report)
            _check_row_outputs(inputs, results, standards, reporting)
            if scheduler and not inputs.table_paths:
                raise ValueError("every input is a saved file, so --scheduler has nothing to read")
            try:
                result = inputs.fit(threads=threads, **keywords)
            except pls.NoFitError as error:
                save_only = Results(save=results.save, overwrite=results.overwrite)
                has_queries = (
                    prediction.has_points or standards.back_calculate or limits.detection_limits
                )
                if (
                    not results.save
                    or results != save_only
                    or has_queries
                    or reporting != Reporting()
                ):
                    raise
                if not results.overwrite:
                    _check_saved_fit_not_lost(results.save, inputs, error)
                with outputs:
                    outputs.save_result(results.save, error.moments)
                print_note(f"no fit yet: {error}")
                print_note(f"Saved the moments in {results.save}, to be merged with more rows.")
                return
            estimate = prediction.evaluate(result) if prediction.has_points else None
            unknowns = reporting.read_unknowns(inputs, result, prediction)
            replicates = reporting.get_constant_replicates(prediction)
            found_limits = limits.compute_limits(result, replicates)
            sections: dict[str, Section | None] = {
                "back_calculation": inputs.back_calculate(result)
                if standards.back_calculate
                else None,
                "detection_limits": found_limits,
                "inverse" if prediction.inverse else "predict": estimate,
                "unknowns": unknowns,
            }
            report = inputs.report(result, diagnose=results.diagnose)
            with outputs:
                _write_files(result, report, inputs, prediction, results, plot_style, outputs)
                if reporting.report:
                    text = inputs.format_report(
                        report, unknowns=unknowns, estimate=estimate, level=prediction.level,
                        diagnose=results.diagnose, plot_options=plot_style.to_keywords(),
                        **limits.build_keywords(replicates),
                    )  # fmt: skip
                    outputs.write_report(reporting.report, text, overwrite=results.overwrite)
        if results.output and unknowns:
            print_note(
                "-o has the coefficients; for a table of the unknowns, use --save and then "
                "polylsq predict -o"
            )
        if results.json:
            print_json(report.to_dict() | _build_sections_json(sections))
            return
        outputs.print_report(str(report))
        for section in filter(None, sections.values()):
            keywords = {"limits": found_limits} if section is unknowns else {}
            outputs.print_report(f"\n{section.to_string(**keywords)}")


def _check_piece_flags(
    files: Sequence[str | Path], polynomial: options.Polynomial, shape: options.Shape
) -> None:
    # The library cannot distinguish an explicit "auto" from its default.
    if polynomial.degree == "auto" and (shape.knots or shape.knot_count):
        flag, degree = ("--knots", 3) if shape.knots else ("--knot-count", 1)
        raise ValueError(
            f"-d auto applies to a single polynomial, so it excludes {flag}; give the degree of "
            f"the pieces, or omit -d for degree {degree}"
        )
    for name in map(str, files if shape.knots else ()):
        if io.is_number(name) and not Path(name).exists():
            raise ValueError(f"{name} is not a file; separate knots by commas: --knots 25,40,60")


def _check_row_outputs(
    inputs: io.FileSet, results: Results, standards: Standards, reporting: Reporting
) -> None:
    if not inputs.saved_paths:
        return
    if results.diagnose:
        raise ValueError("a saved file holds no rows, which --diagnose needs")
    flags = {
        "--plot": results.plot,
        "--residuals": results.residuals,
        "--back-calculate": standards.back_calculate,
        "--report": reporting.report,
    }
    for flag, is_given in flags.items():
        if is_given and not inputs.table_paths:
            raise ValueError(f"a saved file holds no rows, so {flag} needs a table as well")
        if is_given:
            print_note(f"a saved file holds no rows, so {flag} covers only the data files")


def _check_saved_fit_not_lost(path: Path, inputs: io.FileSet, error: pls.NoFitError) -> None:
    """Moments that give no fit may replace a saved fit only if they include it."""
    is_other_file = (
        path.exists() and path.stat().st_size and not any(map(path.samefile, inputs.saved_paths))
    )
    if is_other_file and isinstance(pls.load(path), pls.Fit):
        raise pls.DataError(f"{error}. The fit in {path} is left as it was")


def _write_files(
    result: pls.Fit,
    report: pls.Report,
    inputs: io.FileSet,
    prediction: Prediction,
    results: Results,
    plot_style: PlotStyle,
    outputs: CommandOutputs,
) -> None:
    if results.save:  # written first, so renamed last: a failed run leaves it unchanged
        outputs.save_result(results.save, result)
    if results.plot:
        keywords = prediction.build_plot_keywords(result) | plot_style.to_keywords()
        figure = report.plot(pyplot=False, **keywords)
        outputs.write_figure(results.plot, figure)
    if results.output:
        outputs.write_result(results.output, result, inputs)
    if results.residuals and inputs.netcdf:
        outputs.write_dataset(results.residuals, inputs.build_residual_dataset(report))
    if results.residuals and inputs.table:
        rows = io.join_results(inputs.table, report.iter_residuals())
        outputs.write_rows(results.residuals, rows)


def _build_sections_json(sections: dict[str, Section | None]) -> dict[str, Any]:
    members = {name: section.to_dict() for name, section in sections.items() if section}
    for name in members.keys() - {"back_calculation", "unknowns"}:
        members[name].pop("keys", None)  # already among the fit's JSON members
    return members
