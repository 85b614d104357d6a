import pytest

from connector.sandbox import connect


@pytest.fixture
def worker(rig):
    running = connect.Connect(rig.sandbox, f"{rig.name}-worker", avro=True)
    yield running
    running.process.end()
