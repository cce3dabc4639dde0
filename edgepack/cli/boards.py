"""Define `edgepack boards`, `doctor` and `rollback`."""

import json
from dataclasses import asdict

from typer import Exit

from edgepack.cli.options import JsonOption, OptionalBoardOption, SshGroup


def boards(as_json: JsonOption = False) -> None:
    """List the boards that edgepack has profiles for."""
    from edgepack.hardware.catalogue import list_boards
    from edgepack.report.summary import TextTable
    from edgepack.report.terminal import rich_table, stdout_console

    profiles = list_boards()
    if as_json:
        print(json.dumps([profile.model_dump() for profile in profiles], indent=2))
        return
    rows = [
        [
            profile.name,
            profile.description,
            profile.isa,
            f"{profile.cores} {profile.core}",
            f"{profile.clock_ghz:.1f}",
        ]
        for profile in profiles
    ]
    stdout_console().print(
        rich_table(TextTable(["Name", "Board", "ISA", "Cores", "GHz"], rows), text_columns=2)
    )


def doctor(*, board: OptionalBoardOption = None, ssh: SshGroup, as_json: JsonOption = False) -> None:
    """Check the local tools, and a board if one is named."""
    from rich.table import Table
    from rich.text import Text

    from edgepack.deployment.doctor import doctor
    from edgepack.report.terminal import stdout_console

    checks = doctor(board, **vars(ssh))
    if as_json:
        print(json.dumps([asdict(check) for check in checks], indent=2))
    else:
        table = Table.grid(padding=(0, 2))
        for is_detail in (False, False, True):
            table.add_column(no_wrap=not is_detail, overflow="fold")
        colours = {"ok": "green", "warning": "yellow", "failed": "bold red"}
        for check in checks:
            table.add_row(Text(check.status, colours[check.status]), check.name, check.detail)
        stdout_console().print(table)
    if any(check.status == "failed" for check in checks):
        raise Exit(1)


def rollback(*, board: OptionalBoardOption = None, ssh: SshGroup) -> None:
    """Put a board's previous deployment back. A second rollback undoes the first."""
    from edgepack.deployment.rollback import rollback

    rollback(board, **vars(ssh))
