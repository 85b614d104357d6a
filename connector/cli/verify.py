import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command
from connector.cli.logs import printable
from connector.cli.progress import progress_display
from connector.model.names import counted

if TYPE_CHECKING:
    from connector.commands.verify.report import Verdict

SHOWN_KEYS = 20
_WHERE = {"missing": "only in the table", "extra": "only in the topic", "differing": "differs"}


def verify(
    table: Annotated[
        str | None, typer.Argument(metavar="TABLE", help="A captured table, or a pattern. Default: all.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    repair: Annotated[bool, typer.Option("--repair", help="Have the connector correct the differences.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    wait: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Wait this long for lag, a lock or a backfill.")
    ] = 60,
) -> None:
    """Compare each topic with its table.

    It compares the latest state of each key, while the application keeps writing.
    It exits 1 unless each table is shown to be equal, or is repaired.
    """
    with command(config) as file:
        from connector.commands.verify import command as work
        from connector.commands.verify.report import LIMITS

        verdicts = []
        for verdict in work.verify(file.settings(), table, repair=repair, wait_s=wait, show=progress_display()):
            verdicts.append(verdict)
            if not as_json:
                print("\n".join(map(printable, _lines(verdict))), flush=True)
        equal = bool(verdicts) and all(verdict.outcome in ("equal", "repaired") for verdict in verdicts)
        if as_json:
            print(json.dumps({"equal": equal, "tables": list(map(asdict, verdicts)), "limits": LIMITS}, indent=2))
        else:
            print("\n".join(["", "What this cannot prove", *(f"  - {limit}" for limit in LIMITS), ""]))
            print(_summary(verdicts, repair=repair))
        sys.exit(0 if equal else 1)


def _lines(verdict: "Verdict") -> Iterator[str]:
    if verdict.outcome == "unverified":
        yield f"{verdict.table}: not verified, since {verdict.reason}"
        return
    outcome = {"equal": "equal", "repaired": f"{verdict.finding}, now repaired"}.get(verdict.outcome, verdict.finding)
    yield f"{verdict.table}: {outcome} ({counted(verdict.rows, 'row')} against {verdict.topic}, at {verdict.position})"
    for kind, named in verdict.faults.items():
        for each in named.keys[:SHOWN_KEYS]:
            key = " ".join(
                f"{column}={text if text.lstrip('-').isalnum() else repr(text)}" for column, text in each.key.items()
            )
            detail = f": {', '.join(each.columns) or 'the record is unreadable'}" if kind == "differing" else ""
            yield f"  {_WHERE[kind]}  {key}{detail}"
        if named.keys and named.count > SHOWN_KEYS:
            yield f"  {_WHERE[kind]}  and {named.count - SHOWN_KEYS:,} more"
    yield from (f"  {note}" for note in verdict.notes)
    if verdict.reason:
        yield f"  {verdict.reason}"


def _summary(verdicts: list["Verdict"], *, repair: bool) -> str:
    outcomes = Counter(verdict.outcome for verdict in verdicts)
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
    may_repair = not repair and any(verdict.repairable for verdict in verdicts)
    advice = " To correct them: walferry verify --repair" if may_repair else ""
    return f"{counted(len(verdicts), 'table')}: {counts or 'none'}.{advice}"
