from connector.commands.import_debezium.config import imported
from connector.commands.import_debezium.converters import worker_with
from connector.commands.import_debezium.properties import UNKNOWN
from connector.sandbox import connect


def test_no_property_of_real_debezium_passes_as_one_that_it_ignores(rig):
    worker = connect.Connect(rig.sandbox, rig.name, avro=False)
    try:
        names = worker.property_names()
    finally:
        worker.process.end()
    assert len(names) > 100
    connector = connect.debezium(rig.sandbox, rig.name, rig.name)
    unknown = []
    for name in (*names, "no.such.property"):
        _, notes = imported({name: "x"} | connector, "kafka:9092", None, worker_with("json"))
        unknown += [note.name for note in notes if note.reason == UNKNOWN]
    assert unknown == ["no.such.property"]
