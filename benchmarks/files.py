"""The command on large files. `python benchmarks/files.py 0.1` uses a tenth of the rows."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from harness import COMMAND, format_duration, format_ratio, measure_process, print_header, print_row

ROW_COUNTS = (5_000_000, 50_000_000)
WRITTEN_ROW_COUNT = 10_000_000
GROUP_COUNT = 1000
PANDAS_SCRIPT = """
import sys, numpy as np, pandas as pd
path, columns = sys.argv[1], ["x", "y"]
is_csv = path.endswith("csv")
frame = pd.read_csv(path, usecols=columns) if is_csv else pd.read_parquet(path, columns=columns)
print(np.polyfit(frame.x, frame.y, 2)[::-1].tolist())
"""
POLARS_SCAN_SCRIPT = """
import sys, polars as pl
scan = (pl.scan_csv if sys.argv[1].endswith("csv") else pl.scan_parquet)(sys.argv[1])
print(scan.select(pl.col("x", "y").sum()).collect(engine="streaming").row(0))
"""
POLARS_WRITE_SCRIPT = """
import sys, polars as pl
source, target, *names = sys.argv[1:]
columns = {name: pl.col("y") / (index + 3) for index, name in enumerate(names)}
columns |= {"status": pl.lit("ok")} if "status" in names else {}
pl.read_csv(source).with_columns(**columns).write_csv(target)
"""
WRITING_COMMANDS = ("smooth --window 101 -o", "track -o", "fit -d 3 --residuals")


def generate_frame(row_count):
    """A lazy frame of a noisy parabola, rounded to six decimals, with a key column."""

    def draw_uniform(seed):
        return pl.col("i").hash(seed) / 2.0**64

    x = (10 * draw_uniform(0)).round(6)
    y = (1 + 2 * x + x * x / 2 + draw_uniform(1) - 0.5).round(6)
    numbers = pl.LazyFrame().select(i=pl.int_range(row_count))
    return numbers.select(x=x, y=y, key=pl.col("i").hash(2) % GROUP_COUNT)


def print_headline(scale=1.0):
    print_header(
        "CSV files, as whole processes",
        *("command", "rows", "polylsq", "Polars script", "polylsq's time over the script's"),
    )
    with tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "rows.csv"), Path(directory, "out.csv")

        def measure_best_time(arguments):
            times = []
            for _ in range(2):
                target.unlink(missing_ok=True)  # replacing a large file would add its deletion
                times.append(measure_process(arguments, 1)[1])
            return min(times)

        def print_times(arguments, row_count, *times):
            cells = (*map(format_duration, times), format_ratio(times[0] / times[1]))
            print_row(f"`{arguments}`", f"{row_count:,}", *cells)

        row_count = int(scale * ROW_COUNTS[1])
        generate_frame(row_count).sink_csv(source)
        fit_command = [*COMMAND, "fit", source, "-x", "x", "-y", "y", "-d", "2", "--json"]
        output, fit_time, _ = measure_process(fit_command, 2)
        np.testing.assert_allclose(json.loads(output)["coef"], [1, 2, 0.5], atol=0.05)
        scan_time = measure_best_time([sys.executable, "-c", POLARS_SCAN_SCRIPT, source])
        print_times("fit -d 2", row_count, fit_time, scan_time)

        row_count, rng = int(scale * WRITTEN_ROW_COUNT), np.random.default_rng(0)
        x = np.cumsum(rng.uniform(0.5, 1.5, row_count))
        pl.DataFrame({"x": x, "y": np.sin(x / 3000) + rng.normal(0, 0.1, len(x))}).write_csv(source)
        for arguments in WRITING_COMMANDS:
            name, *options = arguments.split()
            polylsq_time = measure_best_time([*COMMAND, name, source, *options, target])
            written = pl.scan_csv(target)
            assert written.select(pl.len()).collect().item() == row_count
            assert written.tail(1).collect()["x"].item() == x[-1]
            added_names = written.collect_schema().names()[2:]
            script = [sys.executable, "-c", POLARS_WRITE_SCRIPT, source, target, *added_names]
            print_times(f"{arguments} out.csv", row_count, polylsq_time, measure_best_time(script))


def main(scale=1.0):
    print_headline(scale)
    memory_rows = []
    print_header(
        "A parabola from a file, as whole processes",
        *("file", "rows", "polylsq", "pandas and `numpy.polyfit`", "Polars, only scanning"),
    )
    for kind in ("csv", "parquet"):
        for row_count in (int(scale * row_count) for row_count in ROW_COUNTS):
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, f"rows.{kind}")
                getattr(generate_frame(row_count), f"sink_{kind}")(path)
                fit_command = [*COMMAND, "fit", path, "-x", "x", "-y", "y", "-d", "2", "--json"]
                output, polylsq_time, peak = measure_process(fit_command, 3)
                baseline_output, baseline_time, baseline_peak = measure_process(
                    [sys.executable, "-c", PANDAS_SCRIPT, path], 2
                )
                assert json.loads(output)["n"] == row_count
                np.testing.assert_allclose(
                    json.loads(output)["coef"], json.loads(baseline_output), 1e-9
                )
                scan_time = measure_process([sys.executable, "-c", POLARS_SCAN_SCRIPT, path], 3)[1]
                speedup = format_ratio(baseline_time / polylsq_time)
                print_row(
                    *(kind, f"{row_count:,}", format_duration(polylsq_time)),
                    f"{format_duration(baseline_time)} ({speedup})",
                    f"{format_duration(scan_time)} ({scan_time - polylsq_time:+.2f} s)",
                )
                output, *grouped = measure_process([*fit_command, "--by", "key"], 2)
                assert sum(json.loads(output)["n"]) == row_count
                plotted = measure_process([*fit_command, "--plot", Path(directory, "fit.png")], 2)[
                    1:
                ]
                runs = (polylsq_time, peak), grouped, plotted, (baseline_time, baseline_peak)
                memory_rows.append(
                    [
                        kind,
                        f"{row_count:,}",
                        *(f"{mb:,.0f} MB, {format_duration(t)}" for t, mb in runs),
                    ]
                )
    print_header(
        "Peak memory", "file", "rows", "plain", f"{GROUP_COUNT:,} groups", "with a plot", "pandas"
    )
    for cells in memory_rows:
        print_row(*cells)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
