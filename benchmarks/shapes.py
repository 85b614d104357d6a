"""Workloads of other shapes, for Walferry alone. Most run at a tenth of their size too, to show how cost grows."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka.admin import AdminClient

from benchmarks.contenders import TABLE, Contender, Release, Track, Walferry
from benchmarks.usage import core_percents
from benchmarks.workloads import CREATE, DRAIN, MEMORY, RATE, Figures, Results, open_tracks, race
from connector.model.names import counted
from connector.sandbox import Sandbox
from connector.tables.selection import TABLES_MAX

UNTIL_NOW = "run", "--until", "now"
OUR_CORE, THEIR_CORE = "% of a core, idle", "% of a core in PostgreSQL, idle"
SETTLE_S, IDLE_S = 5, 30
_NOISE = """CREATE TABLE noise (pool bytea); ALTER TABLE noise ALTER pool SET STORAGE EXTERNAL;
    INSERT INTO noise SELECT string_agg(sha256(int4send(part)), '') FROM generate_series(1, 130000) part"""


def tables(sandbox: Sandbox, contenders: Sequence[Contender], scale: float) -> Results:
    """Many tables: a first and a later run with one change in each, a backlog across all, and rest."""
    return [(counted(count, "table"), _tables(sandbox, count, int(15_000 * scale))) for count in (1, 1000)]


def most_tables(sandbox: Sandbox, contenders: Sequence[Contender], scale: float) -> Results:
    """The same with as many tables as one connector takes."""
    return [(counted(count, "table"), _tables(sandbox, count, int(15_000 * scale))) for count in (1, TABLES_MAX)]


def columns(sandbox: Sandbox, contenders: Sequence[Contender], scale: float) -> Results:
    """A backlog of inserts into a wide table, whose columns are integers, texts, decimals and timestamps."""
    kinds = [("int", "n"), ("text", "'value ' || n"), ("numeric(12,2)", "n / 100.0"), ("timestamptz", "now()")]
    results = []
    for width in (20, 200):
        chosen, rows = (kinds * width)[: width - 1], int(200_000 * scale / width) * 100
        definitions = ", ".join(f"c{at} {type_}" for at, (type_, _) in enumerate(chosen))
        figures = _inserts(sandbox, definitions, ", ".join(value for _, value in chosen), rows)
        results.append((f"{width} columns", figures | {"values/s": figures[RATE] * width}))
    return results


def large(sandbox: Sandbox, contenders: Sequence[Contender], scale: float) -> Results:
    """A backlog of inserts of large rows."""
    results = []
    for size_kb in (10, 100):
        rows = int(6000 * scale / size_kb) * 100
        figures = _inserts(sandbox, "body text", _noise(size_kb), rows)
        results.append((f"{size_kb} kB rows", figures | {"MB/s": figures[RATE] * size_kb / 1000}))
    return results


def toast(sandbox: Sandbox, contenders: Sequence[Contender], scale: float) -> Results:
    """A backlog of updates that leave a 4 kB value alone, which Walferry then reads from the table."""
    rows = int(2000 * scale) * 100
    settings = {"tables": [{"table": TABLE, "backfill": False}]}
    ours = [
        Release(each.commit, settings) if isinstance(each, Release) else Walferry(settings=settings)
        for each in contenders
    ]
    with open_tracks(sandbox, ours, snapshots=True) as tracks:
        _remake(tracks[0], "version int, body text")
        _sql(tracks[0], f"INSERT INTO {TABLE} SELECT n, 0, {_noise(4)} FROM generate_series(1, {rows}) n")
        for walferry, track in zip(ours, tracks, strict=True):
            _begin(walferry, track)
        _in_hundreds(tracks[0], rows, f"UPDATE {TABLE} SET version = 1 WHERE id BETWEEN low AND low + 99")
        return [(each.title, race(each, track, rows)) for each, track in zip(ours, tracks, strict=True)]


def idle(sandbox: Sandbox, contenders: Sequence[Contender], scale: float) -> Results:
    """One table, and no writes."""
    with open_tracks(sandbox, [walferry := Walferry()]) as (track,):
        return [(walferry.title, _at_rest(walferry, track))]


def pair(sandbox: Sandbox, contenders: Sequence[Contender], scale: float) -> Results:
    """The drain's backlog over two tables: one connector for both, and then one for each, from start to exit."""
    rows, other = int(10_000 * scale) * 100, f"{TABLE}_2"
    both, first, second = (Walferry(settings={"tables": names}) for names in ([TABLE, other], [TABLE], [other]))
    with open_tracks(sandbox, everyone := [both, first, second], snapshots=True) as tracks:
        _sql(tracks[0], CREATE.replace(TABLE, other))
        for walferry, track in zip(everyone, tracks, strict=True):
            _begin(walferry, track)
        _sql(tracks[0], DRAIN.format(rows), DRAIN.format(rows).replace(TABLE, other), "VACUUM ANALYZE", "CHECKPOINT")
        results = []
        for title, places in (("One connector", [0]), ("Two connectors", [1, 2])):
            with ThreadPoolExecutor() as pool:
                runs = list(pool.map(lambda at: everyone[at].time_to_finish(tracks[at], *UNTIL_NOW), places))
            results.append((title, {RATE: 2 * rows / max(runs)[0], MEMORY: sum(peak_mb for _, peak_mb in runs)}))
        for track in tracks:
            _delete_topics(track)
    return results


def _tables(sandbox: Sandbox, count: int, transactions: int) -> Figures:
    walferry = Walferry(settings={"tables": [f"{TABLE}_*"]})
    with open_tracks(sandbox, [walferry], snapshots=True) as (track,):
        names = [f"{TABLE}_{number}" for number in range(count)]
        _sql(track, *(f"{CREATE.replace(TABLE, name)}; INSERT INTO {name} VALUES (-1)" for name in names), "ANALYZE")
        walferry.prepare(track)
        first_s, _ = walferry.time_to_finish(track, *UNTIL_NOW)
        _sql(track, *(f"DELETE FROM {name}" for name in names))
        later_s, _ = walferry.time_to_finish(track, *UNTIL_NOW)
        _sql(track, DRAIN.format(100))
        spread = f"""EXECUTE format('INSERT INTO {TABLE}_%s SELECT id + %s, account, email, note, amount, score, active,
            created_at, due, token, details FROM {TABLE}', low / 100 % {count}, low)"""
        _in_hundreds(track, rows := 100 * transactions, spread)
        drain_s, peak_mb = walferry.time_to_finish(track, *UNTIL_NOW)
        figures = {"s, first run": first_s, "s, later run": later_s, RATE: rows / (drain_s - later_s), MEMORY: peak_mb}
        figures |= _at_rest(walferry, track)
        walferry.spawn(track, "verify", f"{TABLE}_0").finish("verify a table", None)
        if count < TABLES_MAX:  # that would take longer than to end the sandbox
            _delete_topics(track)
    return figures


def _at_rest(walferry: Walferry, track: Track) -> Figures:
    began, process = time.monotonic(), walferry.start(track)
    process.wait_until(lambda: "Streaming" in process.output(), "the start")
    start_s = time.monotonic() - began
    time.sleep(SETTLE_S)
    with track.sandbox.postgres.connect() as connection:
        backends = connection.execute("SELECT pid FROM pg_stat_activity WHERE application_name = 'walferry'").fetchall()
    ours, theirs = core_percents([[process.pid], [pid for (pid,) in backends]], IDLE_S)
    process.end()
    return {"s until it streams": start_s, OUR_CORE: ours, THEIR_CORE: theirs}


def _inserts(sandbox: Sandbox, definitions: str, values: str, rows: int) -> Figures:
    with open_tracks(sandbox, [walferry := Walferry()], snapshots=True) as (track,):
        _remake(track, definitions)
        _begin(walferry, track)
        _in_hundreds(track, rows, f"INSERT INTO {TABLE} SELECT n, {values} FROM generate_series(low, low + 99) n")
        return race(walferry, track, rows)


def _noise(size_kb: int) -> str:
    """SQL for hex digits that are others in each row `n`, so that little can be compressed."""
    start = f"(n::int8 * {size_kb * 1000} % 4000000)::int + 1"
    return f"(SELECT encode(substring(pool FROM {start} FOR {size_kb * 500}), 'hex') FROM noise)"


def _remake(track: Track, definitions: str) -> None:
    _sql(track, f"DROP TABLE {TABLE}; CREATE TABLE {TABLE} (id bigint PRIMARY KEY, {definitions})", _NOISE)


def _begin(walferry: Walferry, track: Track) -> None:
    walferry.prepare(track)
    walferry.time_to_finish(track, *UNTIL_NOW)


def _in_hundreds(track: Track, rows: int, statement: str) -> None:
    loop = f"DO $$ BEGIN FOR low IN 1..{rows} BY 100 LOOP {statement}; COMMIT; END LOOP; END $$"
    _sql(track, loop, "VACUUM ANALYZE", "CHECKPOINT")


def _sql(track: Track, *statements: str) -> None:
    with track.sandbox.postgres.connect(track.database) as connection:
        for statement in statements:
            connection.execute(statement)


def _delete_topics(track: Track) -> None:
    admin = AdminClient({"bootstrap.servers": track.sandbox.kafka.address, "log_level": 0})
    ours = [name for name in admin.list_topics(timeout=60).topics if name.startswith(f"{track.name}.")]
    for deletion in admin.delete_topics(ours).values():
        deletion.result()
