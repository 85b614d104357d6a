-- Flink SQL copies public.orders, from Debezium's format in JSON.
-- Walferry's config comes from `walferry init --readers flink-json`, so decimals and times are strings.
-- This reader needs each update's old row, so the table has REPLICA IDENTITY FULL.
SET 'table.local-time-zone' = 'UTC';
SET 'execution.checkpointing.interval' = '1s';
-- A backfill sends rows that Flink has already.
SET 'table.exec.source.cdc-events-duplicate' = 'true';

CREATE TABLE events (
  id INT, big BIGINT, item STRING, price DECIMAL(10, 2), ratio DOUBLE, paid BOOLEAN, due STRING,
  made TIMESTAMP_LTZ(6), seen TIMESTAMP_LTZ(6), token STRING, data BYTES, doc STRING,
  PRIMARY KEY (id) NOT ENFORCED
) WITH (
  'connector' = 'kafka',
  'topic' = 'shop.public.orders',
  'properties.bootstrap.servers' = 'kafka:9092',
  'properties.isolation.level' = 'read_committed',
  'scan.startup.mode' = 'earliest-offset',
  'format' = 'debezium-json',
  'debezium-json.timestamp-format.standard' = 'ISO-8601'
);

CREATE TABLE orders (
  id INT, big BIGINT, item STRING, price DECIMAL(10, 2), ratio DOUBLE, paid BOOLEAN, due DATE,
  made TIMESTAMP(6), seen TIMESTAMP(6), token STRING, data BYTES, doc STRING,
  PRIMARY KEY (id) NOT ENFORCED
) WITH (
  'connector' = 'jdbc',
  'url' = 'jdbc:postgresql://copy:5432/copy?stringtype=unspecified',
  'table-name' = 'orders',
  'username' = 'postgres',
  'password' = 'copy-password'
);

INSERT INTO orders
SELECT id, big, item, price, ratio, paid, CAST(LEFT(due, 10) AS DATE),
  CAST(made AS TIMESTAMP(6)), CAST(seen AS TIMESTAMP(6)), token, data, doc
FROM events;
