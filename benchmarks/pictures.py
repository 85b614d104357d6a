"""Draws the README's pictures: `demo` from a real run of it, and `chart FILE` from `make bench ARGS="--json FILE"`."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from benchmarks.workloads import MEMORY, RATE

FOLDER = Path(__file__).parents[1] / "docs" / "pictures"
COLUMNS = 104
PANELS = [
    ("A backlog of inserts, records a second", "drain", RATE),
    ("One row a transaction, records a second", "oltp", RATE),
    ("The first load of a table, rows a second", "snapshot", RATE),
    ("Memory in that backlog of inserts, MB", "drain", MEMORY),
]
CHARTED = "Walferry, exactly once", "Walferry, encoding: json", "Debezium, JSON, at least once"
LINE_PX, LABEL_PX, BAR_PX = 22, 240, 400


def demo() -> str:
    terminal = {"FORCE_COLOR": "1", "COLUMNS": str(COLUMNS), "TERM": "xterm-256color"}
    command = [sys.executable, "-m", "connector", "demo", "--seconds", "8"]
    output = subprocess.run(command, env=os.environ | terminal, stdout=subprocess.PIPE, text=True, check=True).stdout
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text.from_ansi(output.strip()))
    return re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="make demo"), flags=re.DOTALL)


def chart(file: str) -> str:
    results, shapes, y = json.loads(Path(file).read_text()), [], 0
    for title, workload, unit in PANELS:
        figures = {name: each[unit] for name, each in results[workload].items() if name in CHARTED}
        shapes.append(f'<text x="10" y="{(y := y + LINE_PX + 8)}" font-weight="bold">{title}</text>')
        for name, figure in figures.items():
            y, width = y + LINE_PX, round(BAR_PX * figure / max(figures.values()))
            colour = "#0969da" if name.startswith("Walferry") else "#afb8c1"
            shapes += [
                f'<text x="10" y="{y}">{name}</text>',
                f'<rect x="{LABEL_PX}" y="{y - 13}" width="{width}" height="16" fill="{colour}"/>',
                f'<text x="{LABEL_PX + width + 6}" y="{y}">{figure:,.0f}</text>',
            ]
    size = f'width="{LABEL_PX + BAR_PX + 80}" height="{y + LINE_PX}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    name = sys.argv[1]
    (FOLDER / f"{name}.svg").write_text(chart(sys.argv[2]) if name == "chart" else demo())
