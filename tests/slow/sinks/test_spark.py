"""Spark's structured streaming, with the recipe of docs/sinks.md. Spark has no reader for Debezium's format."""

import subprocess
import sys

import pytest

from connector.sandbox import programs
from tests.slow.sinks import scenario

pytestmark = [pytest.mark.timeout(1200), pytest.mark.local_servers]

VERSION = "4.1.1"


def install(folder):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, f"pyspark=={VERSION}"]
    subprocess.run(command, check=True)


def test_the_native_format(rig, make_rig, tmp_path):
    def check():
        assert spark.exit_code is None, spark.output()[-6000:]

    packages = programs.cached(f"pyspark-{VERSION}", install)
    artifacts = [f"org.apache.spark:spark-{part}_2.13:{VERSION}" for part in ("sql-kafka-0-10", "avro")]
    provided = ["org.apache.hadoop:*", "org.slf4j:*", "org.scala-lang:*"]
    jars = programs.jars(f"spark-{VERSION}", [*artifacts, "org.postgresql:postgresql:42.7.8"], provided)
    scenario.begin(rig, "avro")
    copy, script = make_rig(), tmp_path / "job.py"
    script.write_text(scenario.recipe("spark.py", rig, copy))
    options = f"--master local[2] --driver-class-path '{jars}/*' --conf spark.sql.shuffle.partitions=2"
    options += f" --conf spark.ui.enabled=false --conf spark.local.dir={tmp_path}"
    environment = {
        "PYTHONPATH": str(packages),
        "PYSPARK_SUBMIT_ARGS": f"{options} pyspark-shell",
        "JAVA_HOME": str(programs.java().parents[1]),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    spark = rig.sandbox.supervisor.spawn("spark", [sys.executable, script], cwd=tmp_path, env=environment)
    try:
        scenario.assert_copy_follows(rig, copy, check, {"token": "text", "doc": "text"})
    finally:
        spark.end()
