"""Lists a command's flags under headings in its help."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from typer.core import TyperCommand


class GroupedCommand(TyperCommand):
    """A subclass names its groups. Flags that none of them has come under `rest`."""

    groups: ClassVar[Mapping[str, Collection[str]]]
    """The parameters under each heading, in order."""
    rest: ClassVar[str]
    unlisted: ClassVar[Collection[str]] = ()

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {
            str(parameter.name): record
            for parameter in self.get_params(ctx)
            if parameter.name not in self.unlisted and (record := parameter.get_help_record(ctx))
        }
        grouped = {name for names in self.groups.values() for name in names}
        others = [name for name in records if name not in grouped]
        for heading, names in {**self.groups, self.rest: others}.items():
            with formatter.section(heading):
                formatter.write_dl([records[name] for name in names])
