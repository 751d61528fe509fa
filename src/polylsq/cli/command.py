"""Builds a Click command from a function whose parameters are options, or groups of options."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, get_args

import click


class Declaration(NamedTuple):
    """The second item of a parameter's `Annotated` type. The first gives its type and arity."""

    flags: tuple[str, ...]
    metavar: str | None
    help: str
    is_argument: bool = False


class GroupedCommand(click.Command):
    """Passes the options of each dataclass as one argument, and lists them under its heading."""

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function.__name__, help=function.__doc__, no_args_is_help=True)
        self._function = function
        self._groups: dict[str, Any] = {}
        self._sections: dict[str, list[tuple[click.Parameter, str]]] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            annotation: Any = parameter.annotation
            if dataclasses.is_dataclass(parameter.annotation):
                self._groups[name] = annotation
                for field in dataclasses.fields(annotation):
                    self._add_parameter(field.name, field.type, field.default, annotation.heading)
            else:
                self._add_parameter(name, annotation, parameter.default, "Other options")

    def _add_parameter(self, name: str, annotation: Any, default: Any, heading: str) -> None:
        value_type, (flags, metavar, help, is_argument), *_ = get_args(annotation)
        if NoneType in get_args(value_type):
            value_type = get_args(value_type)[0]
        is_list = value_type == list[str]
        parameter: click.Parameter
        if is_argument:
            is_required = default is inspect.Parameter.empty
            usage = f"{metavar}{'...' * is_list}"
            parameter = click.Argument(
                [name],
                required=is_required,
                nargs=-1 if is_list else 1,
                metavar=usage if is_required else f"[{usage}]",
            )
            heading = "Arguments"
        else:
            types = {list[str]: str, Path: click.Path(path_type=Path)}
            parameter = click.Option(
                [name, *(flags or ["--" + name.replace("_", "-")])],
                type=types.get(value_type, value_type),
                default=default,
                is_flag=value_type is bool,
                multiple=is_list,
                metavar=metavar,
            )
        self.params.append(parameter)
        self._sections.setdefault(heading, []).append((parameter, help))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Reject a repeated single-valued option, of which Click would keep only the last value."""
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, occurrences in Counter(parameters).items():
            if occurrences > 1 and not (parameter.multiple or getattr(parameter, "is_flag", False)):
                ctx.fail(
                    f"{'/'.join(parameter.opts)} takes one value, but is given {occurrences} times"
                )
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        arguments = {
            name: list(value) or None if isinstance(value, tuple) else value
            for name, value in ctx.params.items()
        }
        groups = {
            name: group(*(arguments.pop(field.name) for field in dataclasses.fields(group)))
            for name, group in self._groups.items()
        }
        self._function(**arguments, **groups)

    def get_short_help_str(self, limit: int = 45) -> str:
        """The whole first paragraph, which Click would truncate to `limit` characters."""
        return (self.help or "").partition("\n\n")[0]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {
            heading: [(_format_term(parameter, ctx), help) for parameter, help in entries]
            for heading, entries in self._sections.items()
        }
        other = [*sections.pop("Other options", ()), ("-h, --help", "Show this message and exit.")]
        ordered = {"Arguments": sections["Arguments"]} | sections | {"Other options": other}
        for heading, entries in ordered.items():
            with formatter.section(heading):
                formatter.write_dl(entries)


def _format_term(parameter: click.Parameter, ctx: click.Context) -> str:
    record = parameter.get_help_record(ctx)
    return record[0] if record else parameter.make_metavar(ctx)
