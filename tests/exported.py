"""Executes exported code in each language, and parses the range and error in its comments."""

import math
import re
import shutil
import subprocess
from fractions import Fraction

import ironcalc
import numpy as np
import pytest

PI = Fraction("3.14159265358979323846264338327950288419716939937510")
WARNING_FLAGS = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wconversion", "-Wdouble-promotion"]
UNFUSED_FLAGS = ["-std=c99", "-O0", "-ffp-contract=off"]
FUSED_FLAGS = ["-std=c99", "-O2", "-ffp-contract=fast", "-march=native"]


def join_excel_comments(text):
    return text.replace('")+N("', " ")


def parse_stated_error(text):
    return float(re.search(r"Maximum error: (\S+) from", join_excel_comments(text))[1])


def parse_stated_range(text):
    return [
        float(end)
        for end in re.search(r"for (\S+) <= \S+ <= (\S*\d)", join_excel_comments(text)).groups()
    ]


def list_columns(points):
    """A tuple holds a column for each argument. Anything else is the only column."""
    return [
        np.asarray(column).tolist() for column in (points if type(points) is tuple else [points])
    ]


def parse_c_codes(text, levels):
    """Look up levels in the comments of the enumerations. An unknown level gets -99."""
    codes = {
        level: int(code) for code, level in re.findall(r"= (-?\d+), // '(.*)'$", text, re.MULTILINE)
    }
    return [codes.get(level, -99) if isinstance(level, str) else level for level in levels]


def run_c(texts, points, directory, flags=UNFUSED_FLAGS):
    """Evaluate each C function at its points, in one program because compiling is slow."""
    if not (compiler := shutil.which("cc") or shutil.which("gcc")):
        pytest.skip("no C compiler: neither cc nor gcc is on the path")
    calls, rows, row_counts = "", [], []
    for text, x in zip(texts, points, strict=True):
        name, parameters = re.search(r"^\w+ (\w+)\((.+)\)$", text, re.MULTILINE).groups()
        columns = [parse_c_codes(text, column) for column in list_columns(x)]
        rows += zip(*columns, strict=True)
        row_counts.append(len(columns[0]))
        reads, arguments = [], []
        for index, parameter in enumerate(parameters.split(", ")):
            c_type = parameter.rpartition(" ")[0]
            array, pattern = ("whole", "%lld") if c_type == "long long" else ("real", "%lf")
            reads.append(f'scanf("{pattern}", {array} + {index})')
            arguments.append(f"({c_type}){array}[{index}]")
        calls += f"""for (int k = 0; k < {row_counts[-1]} && {" && ".join(reads)}; k++)
            printf("%.17g\\n", (double){name}({", ".join(arguments)}));\n"""
    variables = "double real[32]; long long whole[32]; (void)real; (void)whole;"
    main = f"int main(void) {{ {variables}\n{calls}}}\n"
    (directory / "main.c").write_text("\n".join(["#include <stdio.h>", *texts, main]), "utf-8")
    subprocess.run(
        [compiler, *WARNING_FLAGS, *flags, "main.c", "-o", "main", "-lm"], cwd=directory, check=True
    )
    numbers = " ".join(str(value) for row in rows for value in row)
    output = subprocess.check_output(directory / "main", input=numbers, text=True)
    return np.split(np.array(output.split(), float), np.cumsum(row_counts)[:-1])


def load_python_namespace(text):
    exec(text.encode(), namespace := {})  # bytes, so an encoding declaration would apply
    del namespace["__builtins__"]
    return namespace


def run_python(text, x):
    function = load_python_namespace(text)[re.search(r"^def (\w+)", text, re.MULTILINE)[1]]
    return function(*x) if type(x) is tuple else function(x)


def run_excel(text, x, row=2, column=1):
    book = ironcalc.create("book", "en", "UTC", "en")
    book.set_user_input(0, 1, 1, text)
    values = []
    for inputs in zip(*list_columns(x), strict=True):
        for index, value in enumerate(inputs, column):
            if isinstance(value, str):
                book.update_cell_with_text(0, row, index, value)
            elif isinstance(value, bool):
                book.update_cell_with_bool(0, row, index, value)
            else:
                book.update_cell_with_number(0, row, index, float(value))
        book.evaluate()
        values.append(book.get_cell_value(0, 1, 1))
    return np.array([np.nan if value in ("#DIV/0!", "#N/A") else value for value in values], float)


def convert_latex_cases(match):
    """A conditional expression, which raises NameError if no case applies."""
    cases = match[1].replace(r"& \text{if }", "if").replace(r"\le", "<=").split(r"\\")
    return f"({' else '.join(cases)} else undefined)"


def run_latex(text, x):
    """Evaluate the LaTeX equation in rational arithmetic, with sines in float64."""
    text = re.sub(r"(?s)\\begin\{tabular\}.*", "", text)
    body = "".join(line for line in text.splitlines() if line[0] != "%")
    body = re.sub(r"\\begin\{cases\}(.*)\\end\{cases\}", convert_latex_cases, body)
    body = re.sub(r" \\times 10\^\{(.*?)\}", r"e\1", body.replace(r"\\&\qquad", ""))
    body = re.sub(r"\^\{(\d+)\}", r"**\1", body).replace(r"\,", "*").replace(r"\cdot", "*")
    body = re.sub(r"\\(sin|pi|theta)", r"\1", re.sub(r"_\{(\d+)\}", r"_\1", body))
    equations = [
        (
            symbol,
            compile(re.sub(r"\b\d[\d.]*(e-?\d+)?", r"F('\g<0>')", side), "latex", "eval"),
            *case,
        )
        for symbol, side, *case in re.findall(
            r"(\w*)\)? &= ([^\\]*)(?:\\text\{ if \} (\w+) = \\text\{(.*?)\})?", body
        )
    ]
    symbols = re.search(r"\((.*?)\) &=", body)[1].split(", ")
    values = []
    for inputs in zip(*list_columns(x), strict=True):
        namespace = {"F": Fraction, "pi": PI, "sin": lambda a: Fraction(math.sin(a % (2 * PI)))}
        for symbol, value in zip(symbols, inputs, strict=True):
            namespace[symbol] = value if isinstance(value, str) else Fraction(value)
        for symbol, code, category, level in equations[1:]:
            if not category or namespace[category] == level:
                namespace[symbol] = eval(code, namespace)
        values.append(eval(equations[0][1], namespace))
    return np.array(values)


def run_exported(language, text, x, directory):
    if language == "c":
        return run_c([text], [x], directory)[0]
    runner = {"python": run_python, "excel": run_excel, "latex": run_latex}[language]
    return runner(text, x if type(x) is tuple else np.asarray(x))
