"""Builds the module with the sanitizer, and runs each target in a process of its own."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import atheris

from connector.sandbox import programs

FOLDER = Path("build/fuzz")
TARGETS = (
    *(f"compiled.{name}" for name in ("pgoutput", "shapes", "copy", "array", "outbox", "event")),
    *(f"interpreted.{name}" for name in ("messages", "values", "records", "config", "importer")),
)


def build():
    packages = ["clang=17", "compiler-rt=17"]  # the second has a part of the sanitizer that is always linked in
    clang = shutil.which("clang") or programs.from_conda_forge("clang-17", packages) / "bin" / "clang"
    source, module = FOLDER / "transcoder.c", FOLDER / "transcoder.so"
    FOLDER.mkdir(parents=True, exist_ok=True)
    subprocess.run([sys.executable, "-m", "cython", "connector/_native/transcoder.pyx", "-o", source], check=True)
    options = ["-g", "-O1", "-w", "-shared", "-fPIC", "-fsanitize=address,fuzzer-no-link", "-fno-sanitize-link-runtime"]
    subprocess.run([clang, *options, f"-I{sysconfig.get_path('include')}", source, "-o", module], check=True)
    return module


def fuzz(module, target, seconds, seed):
    environment = {
        "LD_PRELOAD": str(Path(atheris.path()) / "asan_with_fuzzer.so"),
        "ASAN_OPTIONS": "detect_leaks=0",  # the interpreter frees little at its end
        "PYTHONMALLOC": "malloc",  # or the sanitizer could not see where an object ends
    }
    (corpus := FOLDER / target).mkdir(exist_ok=True)
    options = [
        f"-max_total_time={seconds}",
        f"-seed={seed}",
        f"-max_len={400 if target.startswith('compiled') else 1200}",
        f"-artifact_prefix={corpus}-",
    ]
    command = [sys.executable, "-m", "tests.fuzz.target", module, target, corpus, *options]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, errors="replace")
    if run.returncode or not (done := re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", run.stderr)):
        print(f"{target} has a fault:\n{run.stdout[-4000:]}{run.stderr[-3000:]}", file=sys.stderr, flush=True)
        return False
    print(f"{target}: {int(done[1]):,} inputs reached {done[2]} edges, with no fault", flush=True)
    return True


parser = argparse.ArgumentParser(prog="make fuzz ARGS=", description=__doc__)
parser.add_argument("targets", nargs="*", default=TARGETS, help=f"any of {', '.join(TARGETS)}")
parser.add_argument("--seconds", type=int, default=60, help="for each target")
parser.add_argument("--seed", type=int, default=1)
arguments, built = parser.parse_args(), build()
outcomes = [fuzz(built, each, arguments.seconds, arguments.seed) for each in arguments.targets]
sys.exit(not all(outcomes))
