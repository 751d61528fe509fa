"""Write a Horner form as a Python function."""

import re
import textwrap

from polylsq._output.codegen.languages import (
    INTEGER_LEVEL_PATTERN,
    FunctionWriter,
    Table,
    format_table,
)
from polylsq._output.codegen.listing import (
    BOOLEAN_LEVELS,
    Bisection,
    Listing,
)
from polylsq._regression.polynomial.horner import (
    FLOAT32,
    Arithmetic,
    Category,
)


class _PythonWriter(FunctionWriter):
    def get_template(self, arithmetic: Arithmetic) -> str:
        return "np.float32({})" if arithmetic is FLOAT32 else "{}"

    def format_function(self, name: str, arithmetic: Arithmetic) -> str:
        return "np.power" if name == "pow" else f"np.{name}"

    def format_argument(self, index: int) -> str:
        parameter = self.parameters[index]
        return self.get_template(parameter.arithmetic).format(parameter.symbol)

    def format_conversion(self, expression: str, source: Arithmetic) -> str:
        return expression if source is FLOAT32 else self.template.format(expression)

    def declare_variable(self, name: str, expression: str, is_constant: bool) -> None:
        self.statements.append(f"{name} = {expression}")

    def add_category(self, category: Category) -> None:
        symbol = self.parameters[category.argument_index].symbol
        table = self.create_identifier(f"{symbol}_offsets")
        items = [f"    {level!r}: {text}," for level, text in category.offsets.items() if text]
        self.statements += [f"{table} = {{", *items, "}"]
        # Only booleans and integers are converted to text, so that None cannot match "None".
        pattern = "|".join([*BOOLEAN_LEVELS, INTEGER_LEVEL_PATTERN])
        is_converted = all(re.fullmatch(pattern, level) for level in category.offsets)
        key = 'f"{level}"' if is_converted else "level"
        code = "f" if self.listing.arithmetic is FLOAT32 else "d"
        function = f"lambda level: {table}.get({key}, np.nan)"
        self.add_to_result(f'np.vectorize({function}, otypes="{code}")({symbol})')

    def declare_table(self, name: str, items: Table, arithmetic: Arithmetic) -> str:
        """At module level, so that a call does not build the array again."""
        name = self.create_identifier(f"{self.listing.name.strip('_')}_{name}")
        lines = format_table(items, "{}", "[{}]")
        self.definitions += [f"{name} = np.array([", *lines, f"], np.{arithmetic.name})"]
        return name

    def select_piece(self, piece: str, knots: str, knot_count: int) -> None:
        search = f'np.searchsorted({knots}, {self.format_argument(0)}, side="right")'
        self.declare_variable(piece, search, True)

    def format_entry(self, table: str, row: str, column: int) -> str:
        return f"{table}[{row}, {column}]"

    def check_reading(self, reading: str, low: str, high: str) -> None:
        condition = f"({reading} >= {low}) & ({reading} <= {high})"
        self.statements.append(
            f"{reading} = np.where({condition}, {self.template.format(reading)}, np.nan)"
        )

    def wrap_in_bisection(self, bisection: Bisection, reading: str, body: list[str]) -> None:
        low, high, middle = self.start_bisection(bisection)
        is_below, x = self.create_identifier("is_below"), self.result
        lines = [
            f"for _ in np.arange({bisection.step_count}):",
            f"{x} = {middle}",
            *body,
            f"{is_below} = {self.y} {'<' if bisection.is_increasing else '>'} {reading}",
            f"{low}, {high} = np.where({is_below}, {x}, {low}), np.where({is_below}, {high}, {x})",
        ]
        self.statements += ["\n    ".join(lines), f"{x} = {middle} + 0 * {reading}  # keeps NaN"]

    def write_function(self) -> str:
        if self.form.pieces:
            self.look_up_piece(self.form.pieces)
        form, used = self.form, self.find_polynomial_arguments()
        unused = set(form.mappings) - used - ({0} if form.seasons else set())
        self.define_variables(used | unused)
        self.add_terms()
        for index in sorted(unused):  # so that the result has the shape of every argument
            assignment = "+=" if len(self.parameters) == 1 else f"= {self.y} +"
            zero = self.template.format(0.0)
            self.statements.append(f"{self.y} {assignment} {zero} * {self.symbols[index]}")
        self.add_outer_statements()
        # A docstring, since a comment in the first two lines could declare the file's encoding.
        title, *comments = (
            comment.replace("\\", "\\\\").replace('"', '\\"') for comment in self.listing.comments
        )
        body = [f'"""{title}', "", *comments, '"""', *self.statements]
        header = ["import numpy as np"] * any(re.search(r"\bnp\.", s) for s in self.statements)
        header += ["", *self.definitions] * bool(self.definitions)
        symbols = ", ".join(parameter.symbol for parameter in self.listing.parameters)
        signature = f"def {self.listing.name}({symbols}):"
        code = textwrap.indent("\n".join(body), "    ")
        return "\n".join([*header, *["", ""] * bool(header), signature, code])


def write_python(listing: Listing) -> str:
    return _PythonWriter(listing).write_function()
