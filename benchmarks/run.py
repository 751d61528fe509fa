"""Run every benchmark, or those named: `python benchmarks/run.py single startup`.

With `--record`, only the headline tables are run. They replace those in docs/benchmarks.md.
"""

import contextlib
import importlib
import io
import os
import re
import sys
from pathlib import Path

# "knot_optimality" takes about 20 minutes, and runs only when it is named.
SUITES = [
    "single",
    "automatic",
    "validity",
    "many",
    "terms",
    "splines",
    "knots",
    "knot_inference",
    "auto_weights",
    "monotonic",
    "odr",
    "files",
    "cluster",
    "windows",
    "smoother",
    "loess",
    "trackers",
    "decisions",
    "approximations",
    "dropins",
    "sweep",
    "features",
    "startup",
    "installation",
]
RESULTS_PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


class TeeBuffer(io.StringIO):
    def write(self, text):
        print(text, end="", file=sys.__stdout__, flush=True)
        return super().write(text)


def record_section(section, text):
    pattern = f"(<!-- {section} -->\n).*?(<!-- end -->)"
    page = RESULTS_PAGE.read_text()
    RESULTS_PAGE.write_text(
        re.sub(pattern, lambda m: f"{m[1]}{text.strip()}\n{m[2]}", page, flags=re.S)
    )


if __name__ == "__main__":
    # Installed packages have cached bytecode, so the timed processes must be able to write it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Let OpenBLAS select its best kernels, so that the baselines run at full speed.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    selected_suites = [argument for argument in sys.argv[1:] if argument != "--record"]
    for suite in ["harness", *(selected_suites or SUITES)]:
        module = importlib.import_module(suite)
        if "--record" not in sys.argv:
            module.main()
        elif f"<!-- {suite} -->" in RESULTS_PAGE.read_text():
            with contextlib.redirect_stdout(TeeBuffer()) as output:
                module.print_headline()
            record_section(suite, output.getvalue())
