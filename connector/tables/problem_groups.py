"""Groups problems by cause, so that two hundred tables without a primary key are reported as one problem."""

import re
from collections.abc import Iterable

from connector.errors import Fatal

TOLD_IN_FULL_MAX = 3
NAMED_MAX = 20

# What differs between two problems of one cause: quoted and dotted names, lists in brackets, and numbers.
_PARTICULARS = re.compile(r'"[^"]*"|\([^()]*\)|[^\s".]*\.[^\s"]+|\d+')


def grouped(problems: Iterable[Fatal]) -> list[Fatal]:
    groups: dict[object, dict[tuple[str, str], Fatal]] = {}
    for problem in problems:
        cause: object = problem.problem, problem.fix
        if problem.tables:
            cause = type(problem), _PARTICULARS.sub("", problem.problem.replace(problem.tables[0], ""))
        groups.setdefault(cause, {}).setdefault((problem.problem, problem.fix), problem)
    return [_as_one(list(group.values())) for group in groups.values()]


def _as_one(alike: list[Fatal]) -> Fatal:
    first, *others = alike
    if not others:
        return first
    tables = tuple(dict.fromkeys(table for problem in alike for table in problem.tables))
    fixes = list(dict.fromkeys(problem.fix for problem in alike))
    if len(alike) <= TOLD_IN_FULL_MAX:
        problem = " ".join(each.problem for each in alike)
        fix = " For the next: ".join(fixes)
    else:
        named = ", ".join(tables[1 : NAMED_MAX + 1])
        unnamed = f" and {len(tables) - 1 - NAMED_MAX:,} more" if len(tables) - 1 > NAMED_MAX else ""
        problem = f"{first.problem} The same holds for {named}{unnamed}."
        is_sql = all(re.match("[A-Z]{4}", fix) and fix.endswith(";") for fix in fixes)
        fix = " ".join(fixes) if is_sql or len(fixes) == 1 else f"{first.fix} Do the same for each of the others."
    together = Fatal(problem, fix)
    together.exit_code = first.exit_code
    together.tables = tables
    return together


def about(table: object, problems: Iterable[Fatal]) -> list[Fatal]:
    marked = list(problems)
    for problem in marked:
        problem.tables = (str(table),)
    return marked
