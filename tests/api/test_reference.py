"""The reference page has every public name, with its signature and the options that it takes.

As a script, this rewrites the page's signatures from the code.
"""

import ast
import inspect
import re
import textwrap
from annotationlib import Format
from contextlib import ExitStack
from pathlib import Path

import pytest

import polylsq as pls
from polylsq import io

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "reference.md").read_text(encoding="utf-8")
COMMAND_MODULES = sorted((Path(pls.__file__).parent / "cli").glob("*.py"))
FUNCTION_NAMES = ("fit", "moments", "weighting", "smooth", "track", "Tracker", "approximate")
MODULES_BY_HEADING = {"Functions": pls, "Files and streams": io}
CONSTRUCTED_CLASSES = ("Tracker", "FileSet", "Transaction")
SIGNATURE_BLOCK_PATTERN = re.compile(r"^```text$.*?^```$", re.MULTILINE | re.DOTALL)


def find_quoted_names(text):
    return set(re.findall(r"`(\w+)", text))


def test_each_option_is_listed_with_the_functions_that_take_it():
    listed, functions = {name: set() for name in FUNCTION_NAMES}, set()
    options = PAGE.split("## Options")[1].split("##")[0]
    for names, cell in re.findall(r"^\| (`.*?) \|.*\| (.*) \|$", options, re.MULTILINE):
        if cell != "The same":
            functions = (
                set(FUNCTION_NAMES) - find_quoted_names(cell)
                if cell.startswith("All")
                else find_quoted_names(cell)
            )
        for name in functions:
            listed[name] |= find_quoted_names(names)
    positional = {"x", "y", "t", "z", "at", "degree", "read_keywords"}
    for name in FUNCTION_NAMES:
        assert listed[name] == set(inspect.signature(getattr(pls, name)).parameters) - positional


def format_signature(name, function):
    """The signature without annotations, and with any default that is a function abbreviated."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(
            function, annotation_format=Format.STRING
        ).parameters.values()
        if parameter.name != "self"
    ]
    text = re.sub(r"<(built-in )?function .*?>(?=[,)])", "...", str(inspect.Signature(parameters)))
    return textwrap.fill(name + text.replace("'", '"'), 100, subsequent_indent="    ")


def list_signatures(heading):
    """The entries of the block under a heading, which names a module's functions or one class."""
    if module := MODULES_BY_HEADING.get(heading):
        members = {name: getattr(module, name) for name in module.__all__}
        return [format_signature(*item) for item in members.items() if inspect.isfunction(item[1])]
    name = heading.strip("`")
    cls = getattr(pls if name in pls.__all__ else io, name)
    bases = [base for base in cls.__mro__[1:] if base in (pls.Curve, ExitStack)]
    inherited = dir(bases[0]) if bases else ()
    members = {
        member: value
        for member, value in inspect.getmembers(cls)
        if member == "__call__" or not member.startswith("_")
        if member not in inherited
    }
    methods = {member: value for member, value in members.items() if callable(value)}
    constructor = [format_signature(name, cls.__init__)] if name in CONSTRUCTED_CLASSES else []
    properties = textwrap.wrap(
        ", ".join(member for member in members if member not in methods), 100
    )
    return constructor + properties + [format_signature(*item) for item in methods.items()]


def regenerate_signatures(page):
    def regenerate_section(section):
        heading = section.partition("\n")[0].lstrip("# ")
        return SIGNATURE_BLOCK_PATTERN.sub(
            lambda _: "\n".join(["```text", *list_signatures(heading), "```"]), section
        )

    return "".join(map(regenerate_section, re.split(r"(?m)^(?=##)", page)))


def test_signatures_match_the_code():
    assert regenerate_signatures(PAGE) == PAGE, "run this file as a script to update the page"


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in (pls, io) for name in module.__all__]
)
def test_each_public_name_is_documented(module, name):
    value = getattr(module, name)
    assert name in find_quoted_names(PAGE) and value.__doc__
    if inspect.isfunction(value):
        assert format_signature(name, value) in PAGE
    elif not issubclass(value, Exception) and value is not io.Table:
        assert SIGNATURE_BLOCK_PATTERN.search(PAGE.split(f"### `{name}`")[1].split("##")[0])


@pytest.mark.parametrize("module", COMMAND_MODULES, ids=lambda path: path.stem)
def test_commands_use_only_public_names(module):
    source = module.read_text(encoding="utf-8")
    assert "polylsq._" not in source
    private_attributes = [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)
    ]
    assert [name for name in private_attributes if not name.startswith("self._")] == []


def test_links_between_pages_resolve():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"


if __name__ == "__main__":
    (DOCS / "reference.md").write_text(regenerate_signatures(PAGE), encoding="utf-8")
