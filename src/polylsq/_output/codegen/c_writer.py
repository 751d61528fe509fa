"""Write a Horner form as a C function."""

import re
import textwrap

from polylsq._output.codegen.identifiers import convert_to_word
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
    format_addend,
)
from polylsq._output.formatting import escape_unprintable
from polylsq._regression.polynomial.horner import (
    FLOAT32,
    FLOAT64,
    INTEGER,
    Arithmetic,
    Category,
)

_C_TYPES = {FLOAT32: ("float", "f"), FLOAT64: ("double", ""), INTEGER: ("long long", "LL")}


class _CWriter(FunctionWriter):
    def __init__(self, listing: Listing) -> None:
        super().__init__(listing)
        self.c_type = _C_TYPES[listing.arithmetic][0]

    def get_template(self, arithmetic: Arithmetic) -> str:
        return "{}" + _C_TYPES[arithmetic][1]

    def format_function(self, name: str, arithmetic: Arithmetic) -> str:
        return self.get_template(arithmetic).format(name)

    def format_argument(self, index: int) -> str:
        return self.parameters[index].symbol

    def format_conversion(self, expression: str, source: Arithmetic) -> str:
        return expression if source is self.listing.arithmetic else f"({self.c_type})({expression})"

    def format_distance(self, centre: str | None) -> str:
        distance = super().format_distance(centre)
        return f"(double)({distance})" if self.parameters[0].arithmetic is INTEGER else distance

    def declare_variable(self, name: str, expression: str, is_constant: bool) -> None:
        self.statements.append(f"{'const ' * is_constant}{self.c_type} {name} = {expression}")

    def add_category(self, category: Category) -> None:
        symbol, y = self.parameters[category.argument_index].symbol, self.y
        constants, cases = [], []
        codes = _assign_codes(list(category.offsets))
        for code, (level, offset) in zip(codes, category.offsets.items(), strict=True):
            if offset is None:
                continue
            word = convert_to_word(re.sub("^-", "minus ", level)) or f"level_{code}"
            constant = self.create_identifier(f"{self.listing.name.rstrip('_')}_{symbol}_{word}")
            constants.append(f"    {constant} = {code}, // '{escape_unprintable(level)}'")
            cases.append(
                f"case {constant}: {y} = {y}{format_addend(offset, self.template)}; break;"
            )
        self.definitions += ["enum {", *constants, "};", ""]
        default = f"default: return ({self.c_type})NAN;"
        self.statements.append("\n    ".join([f"switch ({symbol}) {{", *cases, default, "}"]))

    def declare_table(self, name: str, items: Table, arithmetic: Arithmetic) -> str:
        name = self.create_identifier(name)
        shape = f"[{len(items)}]" + f"[{len(items[0])}]" * isinstance(items[0], list)
        lines = format_table(items, self.get_template(arithmetic), "{{{}}}")
        declaration = f"static const {_C_TYPES[arithmetic][0]} {name}{shape} = {{"
        self.statements.append("\n    ".join([declaration, *lines, "};"]))
        return name

    def select_piece(self, piece: str, knots: str, knot_count: int) -> None:
        last, middle = map(self.create_identifier, ("last", "middle"))
        loop = [
            f"for (int {last} = {knot_count}; {piece} < {last};) {{",
            f"    const int {middle} = ({piece} + {last}) / 2;",
            f"    if ({self.format_argument(0)} < {knots}[{middle}]) {last} = {middle};",
            f"    else {piece} = {middle} + 1;",
            "}",
        ]
        self.statements += [f"int {piece} = 0", "\n    ".join(loop)]

    def check_reading(self, reading: str, low: str, high: str) -> None:
        condition = f"!({reading} >= {low} && {reading} <= {high})"
        self.statements.append(f"if ({condition}) return ({self.c_type})NAN")

    def wrap_in_bisection(self, bisection: Bisection, reading: str, body: list[str]) -> None:
        tables = [line for line in body if line.startswith("static ")]
        self.statements += tables
        low, high, middle = self.start_bisection(bisection)
        step, x = self.create_identifier("step"), self.result
        lines = [
            f"const {self.c_type} {x} = {middle}",
            *(line for line in body if line not in tables),
            f"if ({self.y} {'<' if bisection.is_increasing else '>'} {reading}) {low} = {x}",
            f"else {high} = {x}",
        ]
        loop = f"for (int {step} = 0; {step} < {bisection.step_count}; {step}++) {{\n"
        self.statements.append(f"{loop}{textwrap.indent(_join_c_lines(lines), '    ')}\n    }}")
        self.declare_variable(x, middle, False)

    def write_function(self) -> str:
        if self.form.pieces:
            self.look_up_piece(self.form.pieces)
        form, used = self.form, self.find_polynomial_arguments()
        self.define_variables(used)
        unused = set(form.mappings) - used - ({0} if form.seasons or form.pieces else set())
        self.statements += [f"(void){self.parameters[index].symbol}" for index in sorted(unused)]
        listing = self.listing
        has_steps = listing.input_steps or listing.output_steps or listing.reading_limits
        if used or form.seasons or form.categories or form.pieces or has_steps:
            self.add_terms()
            self.add_outer_statements()
        else:
            constant = form.constant or form.polynomial.coef[0]
            self.statements.append(f"return {self.template.format(constant)}")
        parameters = ", ".join(
            f"{_C_TYPES[item.arithmetic][0] if index in form.mappings else 'int'} {item.symbol}"
            for index, item in enumerate(listing.parameters)
        )
        return "\n".join([
            *(["#include <math.h>", ""] if form.seasons or form.categories or has_steps else []),
            *self.definitions,
            *(f"// {comment}" for comment in self.listing.comments),
            f"{self.c_type} {self.listing.name}({parameters})",
            "{",
            _join_c_lines(self.statements),
            "}",
        ])  # fmt: skip


def _join_c_lines(statements: list[str]) -> str:
    return "\n".join(f"    {line}{';' * (line[-1] not in '};')}" for line in statements)


def _assign_codes(levels: list[str]) -> list[int]:
    """Booleans and integers are their own codes. Other levels count from 1, so 0 is invalid."""
    if set(levels) <= set(BOOLEAN_LEVELS):
        return list(map(BOOLEAN_LEVELS.index, levels))
    if all(re.fullmatch(INTEGER_LEVEL_PATTERN, n) and len(n) < 10 for n in levels):
        return list(map(int, levels))
    return list(range(1, len(levels) + 1))


def write_c(listing: Listing) -> str:
    return _CWriter(listing).write_function()
