from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from connector.sandbox import Sandbox  # noqa: E402
from tests.support.cluster import Cluster  # noqa: E402
from tests.support.kafka_proxy import KafkaProxy  # noqa: E402
from tests.support.proxy import Proxy  # noqa: E402
from tests.support.rig import Rig  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--postgres", type=int, default=18, help="the major version of PostgreSQL to test against")
    parser.addoption("--seed", type=int, nargs="+", help="the seeds to simulate, in place of the usual ones")
    parser.addoption("--servers", choices=("local", "containers"), default="local", help="where the servers come from")


def pytest_collection_modifyitems(config, items):
    def applies(item):
        if config.getoption("--servers") == "containers" and item.get_closest_marker("local_servers"):
            return False
        return all(config.getoption("--postgres") >= mark.args[0] for mark in item.iter_markers("postgres_since"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def sandbox(request):
    kind = Sandbox
    if request.config.getoption("--servers") == "containers":
        from tests.support.containers import ContainerSandbox as kind  # noqa: N813 - its import takes a second
    with kind(request.config.getoption("--postgres")) as servers:
        yield servers


@pytest.fixture
def make_rig(sandbox):
    rigs = []

    def make(**options):
        rigs.append(Rig(sandbox, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.end_connectors()
    for rig in rigs:
        rig.close()


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture
def proxy(rig):
    """Stands between the rig's connector and PostgreSQL."""
    port = rig.sandbox.postgres.port
    with closing(Proxy(port)) as between:
        rig.configure(postgres={"dsn": rig.settings["postgres"]["dsn"].replace(f":{port}/", f":{between.port}/")})
        yield between


@pytest.fixture
def kafka_proxy(rig):
    """Stands between the rig's connector and Kafka."""
    with closing(KafkaProxy([int(rig.sandbox.kafka.address.rpartition(":")[2])])) as between:
        rig.configure(kafka={"bootstrap_servers": between.address})
        yield between


@pytest.fixture
def cluster(sandbox):
    with closing(Cluster(sandbox)) as own:
        yield own
