"""A shell beside private servers, for the tutorial."""

import os
import subprocess
import sys
from pathlib import Path

from connector.sandbox import Sandbox
from connector.sandbox.processes import LOOPBACK

DATABASE = "shop"


def open_shell() -> None:
    """Returns when the user leaves it, and the servers have stopped."""
    print("Starting PostgreSQL, Kafka and a schema registry, private and on loopback", flush=True)
    with Sandbox() as sandbox:
        postgres, folder = sandbox.postgres, sandbox.supervisor.folder / "tutorial"
        folder.mkdir()
        with postgres.connect() as connection:
            connection.execute(f"CREATE DATABASE {DATABASE}")
        addresses = {
            "DSN": f"postgresql://postgres@{LOOPBACK}:{postgres.port}/{DATABASE}",
            "KAFKA": sandbox.kafka.address,
            "REGISTRY": sandbox.registry.url,
        }
        # Another variable of libpq, such as PGSERVICE, could lead psql to the user's own database.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        path = os.pathsep.join([str(Path(sys.executable).parent), str(postgres.programs), *os.get_exec_path()])
        print(*(f"  {name}={value}" for name, value in addresses.items()), sep="\n")
        print("This shell has those variables, `psql` and `walferry`. `exit` stops the servers.", flush=True)
        environment = inherited | addresses | {"PGPASSWORD": postgres.password, "PATH": path}
        subprocess.run([os.environ.get("SHELL", "sh")], cwd=folder, env=environment, check=False)
