"""Runs the command under caps on memory and processor time, so that a runaway input fails only its own test."""

import subprocess
import sys

from tests.support.waiting import DEADLINE_S

MEMORY_BYTES_MAX = 256 << 20  # what the chart gives the container

_CAPPED = """
import resource, runpy, sys
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv.pop(1)),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv.pop(1)),) * 2)
runpy.run_module("connector", run_name="__main__")
"""

CONFIG = """\
name: shop
postgres: {dsn: "host=127.0.0.1 port=1"}
kafka: {bootstrap_servers: "127.0.0.1:1"}
schema_registry: {url: "http://127.0.0.1:1"}
"""
PROPERTIES = """\
connector.class=io.debezium.connector.postgresql.PostgresConnector
database.hostname=db
database.dbname=shop
topic.prefix=shop
"""


def config_of(tables):
    return CONFIG + "tables:\n" + "".join(f"  - '{table}'\n" for table in tables)


def capped(*arguments, processor_s=20):
    command = [sys.executable, "-c", _CAPPED, str(MEMORY_BYTES_MAX), str(processor_s), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
    assert result.returncode >= 0, f"killed by signal {-result.returncode}"
    assert "Traceback" not in result.stderr
    return result


def refusal(*arguments, processor_s=20):
    """What the command says as it exits 2."""
    result = capped(*arguments, processor_s=processor_s)
    assert (result.returncode, result.stdout) == (2, "")
    assert "Fix: " in result.stderr or '"fix": ' in result.stderr  # `run` logs JSON
    assert len(result.stderr) < 50_000
    return result.stderr
