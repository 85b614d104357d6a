"""The image, through testcontainers. WALFERRY_BASE_IMAGE names another base, for a machine that can pull none."""

import json
import os
import re
import secrets
from contextlib import contextmanager
from pathlib import Path

import docker
import pytest
from testcontainers.core.container import DockerContainer
from testcontainers.core.image import DockerImage

from benchmarks import workloads
from connector.sandbox.processes import free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(1500)

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def image():
    try:
        docker.from_env().ping()
    except (docker.errors.DockerException, OSError):
        pytest.skip("no container engine answers")
    base = {"BASE": name} if (name := os.environ.get("WALFERRY_BASE_IMAGE")) else {}
    tag = f"walferry-test:{secrets.token_hex(4)}"
    with DockerImage(ROOT, tag=tag, dockerfile_path="deploy/Dockerfile", buildargs=base, network_mode="host"):
        yield tag


@contextmanager
def running(image, rig):
    rig.config_path.chmod(0o644)
    limits = {"read_only": True, "mem_limit": "256m", "memswap_limit": "256m", "cap_drop": ["ALL"]}
    container = DockerContainer(image).with_kwargs(network_mode="host", **limits)
    with container.with_volume_mapping(rig.config_path, "/etc/walferry/walferry.yaml", "ro"):
        inner = container.get_wrapped_container()
        try:
            wait_for(lambda: b"Streaming" in inner.logs() or b"ERROR" in inner.logs(), "the container's start")
            yield inner
        finally:
            print(inner.logs().decode())


def shell(container, script):
    exit_code, output = container.exec_run(["sh", "-c", script])
    return exit_code, output.decode().strip()


def terminate(container):
    container.kill("SIGTERM")
    assert container.wait(timeout=120)["StatusCode"] == 0
    assert b'"Stopped"' in container.logs()


def test_it_delivers_stops_cleanly_and_resumes_exactly(image, rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (0)")
    rig.stream_early()
    port = free_port()
    rig.configure(http={"listen": f"127.0.0.1:{port}"})
    # Podman leaves it out of the image.
    health_check = json.loads(re.search(r"HEALTHCHECK .*\s+CMD (.*)", (ROOT / "deploy/Dockerfile").read_text())[1])
    with running(image, rig) as container:
        rig.wait_for_events("t", 1)
        rig.sql("INSERT INTO t SELECT generate_series(1, 20000)")  # through the spool's volume
        rig.wait_for_events("t", 20_001)
        assert b"compiled transcoder" in container.logs()
        assert b"WARNING" not in container.logs()
        assert shell(container, "id -u") == (0, "10001")
        assert "Read-only file system" in shell(container, "touch /opt/walferry/x")[1]
        assert container.exec_run([word.replace("9187", str(port)) for word in health_check])[0] == 0
        terminate(container)
    rig.sql("INSERT INTO t VALUES (20001)")
    with running(image, rig) as container:
        rig.wait_for_events("t", 20_002)
        terminate(container)
    assert rig.ids("t") == list(range(20_002))


def test_it_carries_the_drain_workload_in_256_mb(image, rig):
    rows = 1_500_000
    rig.sql(workloads.CREATE)
    rig.run()
    rig.sql(workloads.DRAIN.format(rows))
    end = rig.wal_lsn()
    with running(image, rig) as container:
        limit = shell(container, "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>/dev/null")[1]
        assert limit == str(256 << 20), "the engine does not enforce the limit"
        wait_for(
            lambda: rig.checkpoints(settled=False)[-1]["published_lsn"] > end - 10_000, "the drain", deadline_s=600
        )
        print(shell(container, "grep VmHWM /proc/1/status"))
        terminate(container)
    rig.run()
    assert sum(1 for _ in rig.judge.messages(rig.topic(workloads.TABLE))) == rows
