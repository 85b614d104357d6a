"""Spark copies public.orders, from the native format in Avro. It takes the columns and their types from the events.

spark-submit --packages org.apache.spark:spark-sql-kafka-0-10_2.13:4.1.1,org.apache.spark:spark-avro_2.13:4.1.1,\
org.postgresql:postgresql:42.7.8 spark.py
"""

import json
from functools import cache, reduce
from urllib.request import urlopen

import psycopg
from psycopg import sql
from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.avro.functions import from_avro

COPY = "postgresql://copy:5432/copy?user=postgres&password=copy-password"


@cache
def schema(schema_id: int) -> str:
    with urlopen(f"http://registry:8081/schemas/ids/{schema_id}") as answer:
        return json.load(answer)["schema"]


def decoded(records: DataFrame, column: str) -> DataFrame:
    """Bytes 2 to 5 name the schema, which differs after a migration."""
    records = records.withColumn("schema_id", functions.expr(f"conv(hex(substring({column}, 2, 4)), 16, 10)"))
    parts = [
        records.where(records.schema_id == schema_id)
        .select(from_avro(functions.expr(f"substring({column}, 6)"), schema(int(schema_id))).alias(column))
        .select(f"{column}.*")
        for (schema_id,) in records.select("schema_id").distinct().collect()
    ]
    return reduce(lambda one, other: one.unionByName(other, allowMissingColumns=True), parts)


def merge(batch: DataFrame, _: int) -> None:
    """A key's records are in one partition, so the one with the highest offset counts. A tombstone has no value."""
    latest = batch.groupBy("key").agg(functions.max_by("value", "offset").alias("value")).cache()
    if latest.isEmpty():
        return
    decoded(latest, "key").write.jdbc(f"jdbc:{COPY}", "changed_keys", mode="overwrite")
    if has_rows := not (values := latest.where("value IS NOT NULL")).isEmpty():
        rows = decoded(values, "value").where("after IS NOT NULL").select("after.*")
        rows.write.jdbc(f"jdbc:{COPY}", "changed_rows", mode="overwrite")
    with psycopg.connect(COPY) as copy:  # one transaction, which gives the same result if Spark repeats the batch
        copy.execute("CREATE TABLE IF NOT EXISTS orders (LIKE changed_rows, PRIMARY KEY (id))")
        copy.execute("DELETE FROM orders WHERE id IN (SELECT id FROM changed_keys)")
        if has_rows:
            names = sql.SQL(", ").join(map(sql.Identifier, rows.columns))
            copy.execute(sql.SQL("INSERT INTO orders ({0}) SELECT {0} FROM changed_rows").format(names))
    latest.unpersist()


source = {
    "kafka.bootstrap.servers": "kafka:9092",
    "kafka.isolation.level": "read_committed",
    "subscribe": "shop.public.orders",
    "startingOffsets": "earliest",
}
events = SparkSession.builder.getOrCreate().readStream.format("kafka").options(**source).load()
events.writeStream.option("checkpointLocation", "checkpoints/orders").foreachBatch(merge).start().awaitTermination()
