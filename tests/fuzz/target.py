"""Fuzzes one target in this process, with the compiled module that was built for the sanitizer."""

import gc
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import FunctionType

import atheris

MODULE = "connector._native.transcoder"


def main(module_path, target, corpus, *options):
    spec = spec_from_file_location(MODULE, module_path)
    sys.modules[MODULE] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[MODULE])
    group, name = target.split(".")
    cases = getattr(import_module(f"tests.fuzz.{group}"), name)()
    if group == "interpreted":
        _instrument()
    seeds = (at.to_bytes(2) + body for at, case in enumerate(cases) for body in case.examples)
    for number, seed in enumerate(seeds):
        (Path(corpus) / f"example-{number}").write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], corpus, *options], lambda data: cases[int.from_bytes(data[:2]) % len(cases)].check(data[2:])
    )
    atheris.Fuzz()


def _instrument():
    """Has the product's Python functions report their coverage."""
    for each in gc.get_objects():
        if isinstance(each, FunctionType) and (each.__module__ or "").startswith("connector."):
            atheris.instrument_func(each)


main(*sys.argv[1:])
