"""Column names are escaped in exported code, and invalid or inaccurate exports raise."""

import numpy as np
import pandas as pd
import pytest
from exported import load_python_namespace, parse_stated_error, run_c, run_exported

import polylsq as pls

X = np.linspace(0, 10, 30)
LINE = pls.fit([0, 1, 2], [1, 3, 5], 1)
SPECIAL_NAMES = [
    "*/ int stray; /*",
    "ends in a backslash \\",
    "trigraph ??/",
    "two\nlines\rand\u2028more\x0c\x00",
    '"""; stray = 1; """',
    "\\N{ \\x \\u",
    "coding: utf-16",
    '")+1+N("',
    '"' * 200,
    "=1+1",
    "50% of $ & #_{^^M",
    "°C \u202e " + "\U0001f321" * 90,
]


def fit_with_column_name(name):
    frame = pd.DataFrame({name: [0, 1, 2], name + name: [1, 3, 5]})
    return pls.fit(name, name + name, 1, data=frame)


@pytest.mark.parametrize("language", ["python", "excel", "latex"])
@pytest.mark.parametrize("name", SPECIAL_NAMES, ids=range(len(SPECIAL_NAMES)))
def test_column_names_do_not_affect_values(language, name):
    assert run_exported(
        language, fit_with_column_name(name).export(language), [0, 1.5], None
    ).tolist() == [1, 4]


def test_column_names_do_not_affect_values_in_c(tmp_path):
    texts = [
        fit_with_column_name(name).export("c", f"line{k}") for k, name in enumerate(SPECIAL_NAMES)
    ]
    assert np.all(np.array(run_c(texts, [[0, 1.5]] * len(texts), tmp_path)) == [1, 4])


@pytest.mark.parametrize("name", SPECIAL_NAMES, ids=range(len(SPECIAL_NAMES)))
def test_column_names_appear_only_in_comments(name):
    def get_code_lines(fit, language, comment):
        return [line for line in fit.export(language).splitlines() if not line.startswith(comment)]

    fit = fit_with_column_name(name)
    assert get_code_lines(fit, "c", "//") == get_code_lines(LINE, "c", "//")
    assert get_code_lines(fit, "latex", "%") == get_code_lines(LINE, "latex", "%")
    assert list(load_python_namespace(fit.export("python"))) == ["curve"]
    for literal in fit.export("excel").split('")+N("')[1:]:
        assert len(literal.replace('""', '"').encode("utf-16-le")) <= 2 * 255


def test_python_docstring_preserves_column_name():
    assert (
        "'a \"b\" \\n'"
        in load_python_namespace(fit_with_column_name('a "b" \\n').export("python"))[
            "curve"
        ].__doc__
    )


def test_latex_matches_expected_text():
    text = pls.fit(X - 5, 2 * (X - 5) - 3e-7 * (X - 5) ** 3, powers=[1, 3]).export("latex", "a_b")
    assert text[text.index(r"\begin{aligned}") :].splitlines()[:4] == [
        r"\begin{aligned}",
        r"\mathrm{a\_b}(x) &= x\,(2 + x^{2}\,(-3 \times 10^{-7})) \\",
        r"-5 &\le x \le 5",
        r"\end{aligned}",
    ]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["fortran"], {}, "must be one of 'c', 'python', 'excel', 'latex'"),
        (["c", "f(void); int g"], {}, "ASCII letters"),
        (["latex", "\\input"], {}, "ASCII letters"),
        (["excel", ""], {}, "ASCII letters"),
        *((["c", name], {}, "reserved in C") for name in ("double", "sinf", "main", "class", "_x")),
        *((["python", name], {}, "reserved in the Python") for name in ("lambda", "np")),
        (["c"], {"dtype": "float"}, "dtype must be one of"),
        (["c"], {"dtype": np.float16}, "dtype must be one of"),
        (["excel"], {"dtype": "float32"}, "dtype is for c and python"),
        (["c"], {"cell": "A1"}, "cell is for excel"),
        *((["excel"], {"cell": cell}, "one cell") for cell in ("A1+1", "A0", "XFE1", "A1\n", 3)),
    ],
)
def test_invalid_options_raise(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        LINE.export(*arguments, **options)


@pytest.mark.parametrize(
    ("dtype", "kind"), [(float, "double"), (np.float32, "float"), (np.dtype("f4"), "float")]
)
def test_dtype_accepts_type_objects(dtype, kind):
    assert f"{kind} curve({kind} x)" in LINE.export("c", dtype=dtype)


def test_batch_export_requires_selecting_one_curve():
    fits = pls.fit([0, 1, 2] * 2, [0, 0, 0, 1, 3, 5], 1, by=list("aaabbb"))
    with pytest.raises(TypeError, match="choose one"):
        fits.export("c")
    assert fits["b"].export("c") == LINE.export("c")


def test_inaccurate_export_raises():
    def assert_export_raises(curve, message, language="c", dtype="float32"):
        with pytest.raises(pls.DataError, match=message):
            curve.export(language, dtype=dtype)

    assert_export_raises(pls.fit(X, X * 1e40, 1), "too large for float32; use float64")
    assert_export_raises(pls.fit(X, X * 1e-42, 1), "change the units of y")
    assert_export_raises(pls.approximate(abs, (-1, 1), 40), "too large for its range")
    assert_export_raises(
        pls.approximate(np.exp, (0, 1), max_error=1e-9), "above max_error=1e-09; use float64"
    )
    assert_export_raises(
        pls.fit(2**60 + np.arange(30), X, 1), "too narrow for its magnitude", "excel", None
    )
    early_dates = np.arange("1850", "1880", dtype="M8[Y]")
    assert_export_raises(pls.fit(early_dates, X, 1), "from March 1900", "excel", None)


def test_derivative_omits_approximation_error():
    text = pls.approximate(np.sin, (0, 1), max_error=1e-3).derivative().export("c")
    assert text.startswith("// Derivative 1 of the least-squares polynomial of degree 3.\n")
    assert "from the function" not in text
    assert parse_stated_error(text) < 1e-15
