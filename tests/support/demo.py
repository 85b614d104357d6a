import re
from pathlib import Path


def assert_demo_was_exact(output):
    figures = [line.strip("│ ").rsplit(maxsplit=1) for line in output.split("Exactly once")[1].splitlines()[1:6]]
    counts = {label: int(count.replace(",", "")) for label, count in figures}
    assert counts["Changes committed"] == counts["Events received"] > 0
    assert counts["Lost"] == counts["Doubled"] == 0
    assert "kill -9" in output
    hold = re.search(r"([\d,]+) changes of orders have arrived meanwhile, and ([\d,]+) of customers wait", output)
    assert ("0" not in hold.groups(), "customers has caught up" in output) == (True, True)
    assert "on the compiled transcoder" in output


def read_proc(pid, name):
    """Empty for a process that has ended."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def descendants(pid):
    pids = [int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()]
    children = [other for other in pids if f"\nPPid:\t{pid}\n" in read_proc(other, "status")]
    return children + [further for child in children for further in descendants(child)]


def running(pid):
    return bool(read_proc(pid, "cmdline"))
