"""The HTML report of `Fit.write_report` and `polylsq fit --report`, on synthetic data."""

import base64
import gzip
import hashlib
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import stats

import polylsq as pls
from polylsq._api import report_file
from polylsq._input.digests import shorten_paths

CONC = np.repeat([0.0, 1, 2, 5, 10, 20], 2)
AREA = (3 + 12 * CONC + np.random.default_rng(0).normal(size=12)).round(3)
MARKUP = "<script>$\\x$&</script>"


class ParsedReport(HTMLParser):
    """The tags, the text and the tables of a report. Tables are listed by the heading above."""

    def __init__(self, path="r.html"):
        super().__init__()
        self.source = Path(path).read_text(encoding="utf-8")
        self.tags, self.texts, self.headings, self.tables, self.images = set(), [], [], {}, []
        self._tag, self._rows = None, []
        self.feed(self.source)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self._tag, attrs = tag, dict(attrs)
        if tag == "img":
            self.images.append(base64.b64decode(attrs["src"].partition("base64,")[2]))
        elif tag == "table":
            self._rows = []
            self.tables.setdefault(self.headings[-1], []).append(self._rows)
        elif tag == "tr":
            self._row = []
            self._rows += [self._row] * (attrs.get("class") != "narrow-note")
        elif tag in ("td", "th"):
            self._row.append("")

    def handle_endtag(self, tag):
        self._tag = None

    def handle_data(self, data):
        self.texts.append(data)
        if self._tag in ("h1", "h2", "h3"):
            self.headings.append(data)
        elif self._tag in ("td", "th"):
            self._row[-1] += data

    def get_column(self, heading, name, index=0):
        header, *rows = self.tables[heading][index]
        return [row[header.index(name)] for row in rows]

    def get_numbers(self, heading, name, index=0):
        return np.array(self.get_column(heading, name, index), float)


@pytest.fixture(autouse=True)
def skip_rendering(request, monkeypatch):
    """Rendering takes most of the time, so only tests with "plot" in their name do it."""
    if "plot" not in request.node.name:
        monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def write_standards(path="standards.csv"):
    pl.DataFrame({"conc": CONC, "area": AREA}).write_csv(path)
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def build_run():
    """Standards and unknowns of two analytes, the second with twice the response."""
    rows = [
        (name, analyte, conc, area * gain)
        for analyte, gain in (("a", 1), ("b", 2))
        for name, conc, area in [
            *zip(["std"] * 12, CONC.tolist(), AREA.tolist(), strict=True),
            (f"S{gain}", None, 63.0),
        ]
    ]
    return pl.DataFrame(rows, ["sample", "analyte", "conc", "area"], orient="row")


def invert_line(readings):
    slope, intercept = np.polyfit(CONC, AREA, 1)
    return (np.asarray(readings) - intercept) / slope


def test_calibration_agrees_with_scipy():
    fit = pls.fit(CONC, AREA, 1)
    fit.write_report("r.html", CONC, AREA, unknowns={"A": 63, "B": 3.2, "C": 5.5}, level=0.9)
    report, line = ParsedReport(), stats.linregress(CONC, AREA)
    coef = np.array([line.intercept, line.slope])
    margins = stats.t.ppf(0.95, 10) * np.array([line.intercept_stderr, line.stderr])
    for name, expected in (("90% low", coef - margins), ("90% high", coef + margins)):
        actual = report.get_numbers("Equation and coefficients", name)
        assert (np.abs(actual - expected) <= [0.005, 0.0005]).all()
    actual = report.get_numbers("Back-calculated standards", "back-calculated")
    assert actual == pytest.approx(invert_line(AREA), rel=1e-4)
    assert report.get_column("Unknowns", "sample") == ["A", "B", "C"]
    assert report.get_numbers("Unknowns", "x") == pytest.approx(
        invert_line([63, 3.2, 5.5]), abs=5e-4
    )
    notes = ["", "below the critical value, extrapolated", "below the quantification limit"]
    assert report.get_column("Unknowns", "") == notes
    assert "curvature" in report.get_column("Checks of the residuals", "check")
    assert f"polylsq {pls.__version__}" in report.text
    for values in (CONC, AREA):
        assert hashlib.sha256(values.astype("<f8").tobytes()).hexdigest() in report.text


def test_user_text_stays_text_in_tables_and_plot():
    frame = pl.DataFrame({MARKUP: CONC, f"y{MARKUP}": AREA, "key": MARKUP})
    frame.write_csv("<b>&.csv")
    fit = pls.fit(MARKUP, f"y{MARKUP}", 1, data="<b>&.csv", by="key")
    for path in ("r.html", "again.html"):
        fit.write_report(path, data="<b>&.csv", unknowns={f"{MARKUP}\x1b": 60})
    report = ParsedReport()
    assert report.tags.isdisjoint({"script", "b", "link", "a", "iframe"})
    assert "http" not in report.source.replace("http-equiv", "").partition("base64")[0]
    assert report.get_column("Unknowns", "sample") == [f"{MARKUP}\\x1b"]
    assert f"key {MARKUP}" in report.headings and "<b>&.csv" in report.texts
    svg = ElementTree.fromstring(report.images[0])
    assert {MARKUP, f"y{MARKUP}"} <= set(svg.itertext())
    assert report.source == ParsedReport("again.html").source


def test_plot_options_apply(run_cli):
    write_standards()
    run_cli("fit standards.csv -d 1 --label 'rig 7' --report r.html")
    assert b"rig 7" in ParsedReport().images[0]


@pytest.mark.filterwarnings("error")
def test_analyte_without_standards_has_a_reason_in_place_of_results(run_cli):
    Path("run.csv").write_text(build_run().write_csv() + "S9,c,,55\n")
    run_cli("fit run.csv -d 1 --weights auto --by analyte --unknowns run.csv --report r.html")
    assert ParsedReport().get_column("Unknowns", "", -1) == ["too few points"]


def test_run_is_one_command(run_cli):
    digest = write_standards()
    Path("u.csv").write_text("sample,area,n\nA7,63,3\nA8,,1\n")
    result = run_cli(
        "fit standards.csv -d 1 --unknowns u.csv --replicates n --report r.html --json"
    )
    report, members = ParsedReport(), json.loads(result.stdout)["unknowns"]
    assert digest in report.text
    assert hashlib.sha256(Path("u.csv").read_bytes()).hexdigest() in report.text
    assert members["sample"] == ["A7", "A8"] and members["status"] == ["ok", "missing"]
    assert members["value"][0] == pytest.approx(invert_line(63))
    assert members["low"][0] == pytest.approx(pls.fit(CONC, AREA, 1).inverse(63, replicates=3).low)
    assert report.get_column("Unknowns", "") == ["", "missing"]


@pytest.mark.parametrize("source", ["command", "stdin", "file", "polars", "pandas"])
def test_one_table_holds_standards_and_unknowns(source, run_cli):
    frame = build_run()
    frame.write_csv("run.csv")
    if source in ("command", "stdin"):
        name = "-" if source == "stdin" else "run.csv"
        command = f"fit {name} -d 1 --by analyte --unknowns {name} --report r.html"
        assert "S2" in run_cli(command, input=frame.write_csv()).stdout
    else:
        data = {"file": "run.csv", "polars": frame, "pandas": pd.read_csv("run.csv")}[source]
        fit = pls.fit("conc", "area", 1, data=data, by="analyte")
        fit.write_report("r.html", data=data, unknowns=data)
    report = ParsedReport()
    assert [text for text in report.headings if "analyte" in text] == ["analyte a", "analyte b"]
    for index, gain in enumerate((1, 2)):
        assert report.get_column("Unknowns", "sample", index) == [f"S{gain}"]
        assert report.get_numbers("Unknowns", "conc", index) == pytest.approx(
            [invert_line(63)], abs=1e-3
        )
        assert report.get_numbers("Back-calculated standards", "area", index) == pytest.approx(
            AREA * gain
        )


@pytest.mark.parametrize("is_file", [True, False])
def test_each_y_column_has_its_own_unknowns(is_file):
    data = pl.DataFrame({"conc": CONC, "a": AREA, "b": 2 * AREA})
    unknowns = pl.DataFrame({"sample": ["S"], "a": [63.0], "b": [250.0]})
    unknowns.write_csv("u.csv")
    fit = pls.fit("conc", ["a", "b"], 1, data=data)
    fit.write_report("r.html", data=data, unknowns="u.csv" if is_file else unknowns)
    report = ParsedReport()
    actual = [report.get_numbers("Unknowns", "conc", index)[0] for index in (0, 1)]
    assert actual == pytest.approx(invert_line([63, 125]), abs=1e-3)


def test_columns_of_errors_are_hashed_and_unknowns_need_their_own():
    errors = {"sigma": np.linspace(1, 2, 12), "sigma_x": np.linspace(0.01, 0.02, 12)}
    fit = pls.fit(CONC, AREA, 1, **errors)
    with pytest.raises(pls.DataError, match="unknowns need at_sigma"):
        fit.write_report("r.html", CONC, AREA, **errors, unknowns=[63])
    fit.write_report("r.html", CONC, AREA, **errors, unknowns=[63], at_sigma=1.5)
    report = ParsedReport()
    for values in errors.values():
        assert hashlib.sha256(values.astype("<f8").tobytes()).hexdigest() in report.text
    expected = fit.inverse(63, sigma=1.5).high
    assert report.get_numbers("Unknowns", "high") == pytest.approx([expected], abs=0.005)


def test_frame_digests_follow_the_documented_encoding():
    days = np.arange(12)
    data = {"t": days.astype("M8[D]"), "y": np.where(days == 3, -np.nan, AREA), "g": ["é", "b"] * 6}
    pls.fit("t", "y", 1, data=data, by="g").write_report("r.html", data=data)
    readings = np.where(days == 3, np.nan, AREA)
    for content in ((days * 864e11).tobytes(), readings.tobytes(), "é\nb\n".encode() * 6):
        assert hashlib.sha256(content).hexdigest() in ParsedReport().text


def test_files_without_headers_give_unknowns(run_cli):
    np.savetxt("standards.txt", np.column_stack([CONC, AREA]))
    Path("u.txt").write_text("63\n125\n")
    members = json.loads(run_cli("fit standards.txt -d 1 --unknowns u.txt --json").stdout)
    assert members["unknowns"]["value"] == pytest.approx(invert_line([63, 125]))


def test_missing_code_marks_an_unknown(run_cli):
    write_standards()
    Path("run.csv").write_text(Path("standards.csv").read_text() + "NA,63\n")
    run_cli("fit run.csv -d 1 --unknowns run.csv --report r.html")
    assert ParsedReport().tables["Unknowns"][0][0] == ["area", "conc", "stderr", "low", "high"]


def test_digest_is_of_the_bytes_that_were_read():
    write_standards()
    content = gzip.compress(Path("standards.csv").read_bytes())
    Path("s.csv.gz").write_bytes(content)
    inputs = pls.io.FileSet("s.csv.gz")
    report = inputs.report(inputs.fit(degree=1))
    Path("s.csv.gz").write_bytes(b"replaced")
    assert hashlib.sha256(content).hexdigest() in inputs.format_report(report)


def test_directories_are_omitted_and_outliers_keep_their_lines(run_cli, tmp_path):
    x = np.arange(40.0)
    y = x + np.random.default_rng(1).normal(size=40) + 50 * (x == 31)
    pl.DataFrame({"x": x, "y": y, "key": ["a", "b"] * 20}).write_csv("data.csv")
    run_cli(f"fit {(tmp_path / 'data.csv').as_posix()} -d 1 --by key --report r.html")
    report = ParsedReport()
    assert tmp_path.name not in report.source
    assert "line 33" in report.text.partition("Overview")[2]


def test_equal_file_names_keep_one_directory():
    names = shorten_paths(["/home/a/run.csv", "/home/b/run.csv", "/home/b/other.csv"])
    assert [Path(name).as_posix() for name in names.values()] == [
        "a/run.csv",
        "b/run.csv",
        "other.csv",
    ]


def test_undefined_limits_are_omitted_with_a_reason():
    pls.fit(CONC[2:], AREA[2:], 1, weights="1/x^2").write_report("r.html", CONC[2:], AREA[2:])
    report = ParsedReport()
    assert "Detection limits" not in report.headings
    assert "Detection limits are omitted" in report.text and 'weights="auto"' in report.text


@pytest.mark.parametrize(
    ("x", "options", "has_standards"),
    [
        ("date", {"degree": 1}, False),
        (["x", "z"], {"degree": 1}, False),
        ("x", {"degree": 1, "covariates": ["level"]}, False),
        ("x", {"degree": 1, "period": 7}, False),
        ("x", {"degree": 0}, False),
        ("x", {"degree": 1, "knots": [20]}, True),
        ("x", {"degree": 1, "sigma": 1, "sigma_x": "z", "by": "level"}, True),
        ("x", {"degree": 2, "fractions": 0.5}, True),
        ("x", {"degree": 1, "loss": "huber", "weights": "z"}, True),
        ("x", {"degree": 1, "weights": "1/y", "by": "level"}, True),
        ("x", {"degree": 1, "x_transform": "log", "y_transform": "log", "by": "level"}, True),
    ],
    ids=str,
)
def test_other_models_have_the_sections_that_apply(x, options, has_standards):
    rng, index = np.random.default_rng(2), np.arange(1, 41)
    data = pl.DataFrame(
        {
            "x": index,
            "date": np.datetime64("2026-01-01") + index,
            "z": rng.uniform(1, 2, 40),
            "level": ["p", "q"] * 20,
            "y": 5 + index + rng.normal(size=40),
        }
    )
    pls.fit(x, "y", data=data, **options).write_report("r.html", data=data, level=0.9)
    report = ParsedReport()
    assert ("Back-calculated standards" in report.headings) == has_standards
    assert has_standards or "limit" not in report.text
    low, coef, high = (
        report.get_numbers("Equation and coefficients", name, -1)
        for name in ("90% low", "coef", "90% high")
    )
    assert (low < coef).all() and (coef < high).all()


def test_long_tables_and_many_groups_state_what_is_omitted(monkeypatch):
    for name, limit in (("MAX_SECTIONS", 1), ("MAX_STANDARDS", 5), ("MAX_TABLE_ROWS", 3)):
        monkeypatch.setattr(report_file, name, limit)
    data = build_run()
    fit = pls.fit("conc", "area", 1, data=data, by="analyte")
    fit.write_report("r.html", data=data, unknowns=[10, 20, 30, 40])
    report = ParsedReport()
    for text in ("first 1 of 2 groups", "first 5 of 12 rows", "first 3 of 4 unknowns"):
        assert text in report.text
    assert report.get_column("Other unknowns", "analyte") == ["b"] * 3


def test_wide_table_keeps_the_readings_and_names_omitted_columns():
    unknowns = {name: ["1e-05"] for name in "abcdefg"} | {"y": [63]}
    pls.fit(CONC, AREA, 1).write_report("r.html", CONC, AREA, unknowns=unknowns)
    report = ParsedReport()
    assert report.get_column("Unknowns", "y") == ["63"]
    assert "Omitted columns: f, g." in report.text
    assert '<td class="text">1e-05</td>' in report.source  # no class that lets a number wrap


def test_points_are_listed_and_the_terminal_report_is_unchanged(run_cli):
    write_standards()
    for flags, heading in (("--at 3", "Predictions"), ("--inverse 63 --replicates 2", "Unknowns")):
        command = f"fit standards.csv -d 1 {flags}"
        assert run_cli(f"{command} --report r.html").stdout == run_cli(command).stdout
        assert heading in ParsedReport().headings
    assert "replicates = 2" in ParsedReport().text


def test_saved_input_is_hashed_before_it_is_updated(run_cli):
    write_standards()
    run_cli("fit standards.csv -d 1 --save total.polylsq")
    digest = hashlib.sha256(Path("total.polylsq").read_bytes()).hexdigest()
    Path("more.csv").write_text("conc,area\n3,39.5\n4,50.7\n")
    run_cli("fit total.polylsq more.csv --save total.polylsq --report r.html")
    assert digest in ParsedReport().text and "saved rows" in ParsedReport().text


def test_only_an_earlier_report_is_replaced():
    fit = pls.fit(CONC, AREA, 1)
    Path("r.html").write_text("<p>notes</p>")
    with pytest.raises(ValueError, match="is not a polylsq report"):
        fit.write_report("r.html", CONC, AREA)
    assert Path("r.html").read_text() == "<p>notes</p>"
    fit.write_report("r.html", CONC, AREA, overwrite=True)
    fit.write_report("r.html", CONC, AREA, unknowns=63)
    assert "Unknowns" in ParsedReport().headings
    digest = write_standards("input.html")
    with pytest.raises(ValueError, match="is being read"):
        fit.write_report("input.html", "conc", "area", data="input.html", overwrite=True)
    assert hashlib.sha256(Path("input.html").read_bytes()).hexdigest() == digest


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"y": AREA[::-1]}, "another residual sum of squares"),
        ({"x": CONC[1:], "y": AREA[1:]}, "11 rows are usable"),
        ({"y": AREA[::-1], "diagnose": False}, "another residual sum of squares"),
        ({"unknowns": {"A7": [63, 64]}}, "give the mean of each sample"),
        ({"level": 95}, "level"),
        ({"at_sigma": 1}, "describe the readings in unknowns"),
        ({"unknowns": []}, "list of readings"),
        ({"unknowns": [63], "replicates": "n"}, "names a column"),
        ({"unknowns": {"other": [1, 2]}}, "no column 'y'"),
    ],
)
def test_invalid_arguments_write_nothing(keywords, message):
    with pytest.raises(ValueError, match=message):
        pls.fit(CONC, AREA, 1).write_report("r.html", **{"x": CONC, "y": AREA} | keywords)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--report r.pdf", 2, "ends in .html or .htm"),
        ("--report r.html --alpha 0.7", 2, "alpha must be"),
        ("--report r.html --unknowns standards.csv", 1, "rows with an empty 'conc'"),
        ("--report r.html --unknowns absent.csv", 1, "cannot read absent.csv"),
        ("--report r.html --unknowns standards.csv --at 1", 2, "not both"),
        ("--unknowns standards.csv --derivative 1", 2, "omit --derivative"),
        ("--level 0.99 --detection-limits", 2, "for detection limits use --alpha"),
        ("--sigma 1 --sigma-x 5%", 2, "--sigma-x must be a number or a duration"),
        ("--replicates 3", 2, "error: --replicates describes a prediction; add --inverse"),
        ("--report r.html --band simultaneous", 2, "add --at or --inverse"),
    ],
)
def test_failed_command_writes_nothing(flags, status, message, run_cli):
    write_standards()
    result = run_cli(f"fit standards.csv -d 1 -o coef.csv --save f.polylsq {flags}", status)
    assert message in result.stderr
    assert [path.name for path in Path().iterdir()] == ["standards.csv"]


def test_named_pandas_index_labels_the_unknowns():
    unknowns = pd.DataFrame({"y": [63.0, 99.0]}, pd.Index(["A7", "A8"], name="sample"))
    pls.fit(CONC, AREA, 1).write_report("r.html", CONC, AREA, unknowns=unknowns)
    assert ParsedReport().get_column("Unknowns", "sample") == ["A7", "A8"]


def test_first_unknown_with_text_is_not_taken_for_the_header(run_cli):
    write_standards()
    Path("samples.csv").write_text("sample,area\nA,failed\nB,40\nC,50\n")
    command = "fit standards.csv -d 1 --unknowns samples.csv --json"
    assert "if 'failed' is a sample's reading" in run_cli(command, 1).stderr
    members = json.loads(run_cli(f"{command} --missing-values failed").stdout)
    assert members["unknowns"]["sample"] == ["A", "B", "C"]


def test_report_states_the_skipped_lines_of_the_unknowns():
    Path("samples.csv").write_text("sample,y\nA,40\nB,50\nC,failed\n")
    pls.fit(CONC, AREA, 1).write_report("r.html", CONC, AREA, unknowns="samples.csv")
    assert "Unknowns: Skipped the text below the data, starting on line 4" in ParsedReport().text
