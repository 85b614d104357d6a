import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command
from connector.cli.logs import printable
from connector.model.names import counted

if TYPE_CHECKING:
    from connector.commands.check import Report


def check(
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON, with whole schemas.")] = False,
) -> None:
    """Check the config against the servers.

    It lists every problem with PostgreSQL, Kafka and the registry, each with its fix, and changes nothing.
    It also previews topics, keys and schemas, and prints the SQL and the ACLs for an administrator.
    It exits 1 if there are problems.
    """
    with command(config, quiet=True) as file:
        from connector.commands.check import Check

        report = Check(file.settings()).run()
        report.problems = [file.located(problem) for problem in report.problems]
        if as_json:
            problems = [{"problem": each.problem, "fix": each.fix, "tables": each.tables} for each in report.problems]
            tables = [asdict(table) for table in report.tables]
            takeover = [asdict(each) for each in report.takeover]
            print(json.dumps(vars(report) | {"problems": problems, "tables": tables, "takeover": takeover}, indent=2))
        else:
            print("\n".join(map(printable, _lines(report))))
        sys.exit(1 if report.problems else 0)


def _lines(report: "Report") -> Iterator[str]:
    """The problems come last, where a terminal still shows them."""
    yield "Topics"
    for table in report.tables:
        key = f"key ({', '.join(table.key)})" if table.key else "no key"
        share = f", shared as {table.share}" if table.share else ""
        log = f". A log, since {table.log_reason}" if table.log_reason else ""
        yield f"  {table.table} -> {table.topic}, {key}{share}{log}"
        yield "      " + ", ".join(f"{name} {type_}" for name, type_ in table.field_types.items())
    if not report.tables:
        yield "  (none could be previewed)"
    if report.sql:
        yield from ("", "The grants that the role needs, if it does not have them yet")
        yield from (f"  {line}" for statement in report.sql for line in statement.split("\n    "))
    yield from ("", "Kafka ACLs, as arguments of kafka-acls.sh", *(f"  {acl}" for acl in report.acls))
    if report.takeover:
        yield from ("", "The topics' latest records, beside what Walferry would write for their rows as they are now")
    for each in report.takeover:
        outcome = "with these differences:" if each.differences else "with no difference." if each.compared else ""
        yield f"  {each.table} -> {each.topic}: {counted(each.compared, 'record')} compared {outcome}".rstrip()
        yield from (f"    - {difference}" for difference in each.differences)
    if report.notes:
        yield from ("", "Notes", *(f"  - {note}" for note in report.notes))
    yield ""
    count = len(report.problems)
    next_step = "" if report.takes_over else " Start with `walferry run`."
    yield counted(count, "problem") if count else f"No problems.{next_step}"
    for number, problem in enumerate(report.problems, 1):
        yield f"  {number}. {problem.problem}"
        if number == count or report.problems[number].fix != problem.fix:
            yield f"     Fix: {problem.fix}"
