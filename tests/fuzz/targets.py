"""An input's first two bytes pick a plan. The rest must give the twin's records, or the twin's error."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from itertools import product
from pathlib import Path

import atheris

MODULE = "connector._native.transcoder"
EXAMPLES = [
    *(b"t", b"-12", b"1.5e+10", b"-$1,234.50", b"0044-03-15 BC", b"01:02:03.04", b"2020-01-02 03:04:05.6+00"),
    *(
        b"2020-01-02 03:04:05",
        b"\\x00ff",
        b"[1,2.5]",
        b"-12.30",
        b"NaN",
        b"infinity",
        b'{"a":[1e5,"\\n"]}',
        "größe 😀".encode(),
    ),
]


def main(module_path, target, corpus, *options):
    spec = spec_from_file_location(MODULE, module_path)
    sys.modules[MODULE] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[MODULE])
    from tests.support import twins, wire

    text = next(type_ for type_ in twins.TYPES if type_.base == "text")
    if target == "array":
        arrays = [type_ for type_ in twins.TYPES if type_.element]
        plans = [twins.plan_for([type_], encoding=name) for type_ in arrays for name in twins.NATIVE_ENCODINGS]
        plans += [twins.debezium_plan([type_], encoding=name) for type_ in arrays for name in ("numeric", "string")]
    else:
        native = product(twins.TYPES, (0, 1), twins.NATIVE_ENCODINGS)
        plans = [twins.plan_for([type_, text], key_width, encoding=name) for type_, key_width, name in native]
        names = [name for name in twins.CONNECT_ENCODINGS if (target, name) != ("event", "string")]  # that is Python
        plans += [twins.debezium_plan([type_, text], encoding=name) for type_ in twins.TYPES for name in names]
    pairs = [twins.Twins(plan) for plan in plans]

    def inserted(*values):
        return wire.xlog(1, wire.insert(1, values))

    def check(data):
        at, body = int.from_bytes(data[:2]) % len(plans), data[2:]
        match target:
            case "pgoutput":
                pairs[at].agree(body)
                pairs[at].agree_on_stream(
                    [wire.xlog(1, wire.begin(9)), body, body, wire.xlog(9, wire.commit(9, 10)), body]
                )
            case "copy":
                pairs[at].agree_on_rows([body])
            case "array":
                pairs[at].agree(inserted(body))
            case "event":
                twins.agree_on_fingerprints(plans[at], body, 1)

    def examples(at, value):
        match target:
            case "pgoutput":
                return [wire.xlog(1, wire.update(1, [value, wire.UNCHANGED], [value, None])), inserted(value, b"x")]
            case "copy":
                return [value.replace(b"\\", b"\\\\") + b"\ta\\nb\n"]
            case "array":
                return [b'[0:1]={{"%s",NULL},{%s}}' % (value.replace(b"\\", b"\\\\"), value)]
        records = pairs[at].agree(inserted(b"{%s}" % value if plans[at].value.fields[0].codec.element else value, b"x"))
        return [] if isinstance(records, str) else [records[0][1]]

    seeds = (at.to_bytes(2) + body for at in range(len(plans)) for value in EXAMPLES for body in examples(at, value))
    for number, seed in enumerate(seeds):
        (Path(corpus) / f"example-{number}").write_bytes(seed)
    atheris.Setup([sys.argv[0], corpus, *options], check)
    atheris.Fuzz()


main(*sys.argv[1:])
