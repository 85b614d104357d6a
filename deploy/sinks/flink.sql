-- Flink SQL copies public.orders, from the native format in Avro.
SET 'table.local-time-zone' = 'UTC';
SET 'execution.checkpointing.interval' = '1s';

-- Flink's Avro reader takes each timestamp for milliseconds, so those are read as numbers.
CREATE TABLE events (
  id BIGINT,
  `after` ROW<big BIGINT, item STRING, price DECIMAL(10, 2), ratio DOUBLE, paid BOOLEAN, due DATE,
              made BIGINT, seen BIGINT, token STRING, data BYTES, doc STRING>,
  PRIMARY KEY (id) NOT ENFORCED
) WITH (
  'connector' = 'upsert-kafka',
  'topic' = 'shop.public.orders',
  'properties.bootstrap.servers' = 'kafka:9092',
  'properties.isolation.level' = 'read_committed',
  'key.format' = 'avro-confluent',
  'key.avro-confluent.url' = 'http://registry:8081',
  'value.format' = 'avro-confluent',
  'value.avro-confluent.url' = 'http://registry:8081',
  'value.fields-include' = 'EXCEPT_KEY'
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

-- A delete has no `after`, and the tombstone that follows it removes the row.
INSERT INTO orders
SELECT CAST(id AS INT), big, item, price, ratio, paid, due,
  CAST(FROM_UNIXTIME((made - made_us) / 1000000) || '.' || LPAD(CAST(made_us AS STRING), 6, '0') AS TIMESTAMP(6)),
  CAST(FROM_UNIXTIME((seen - seen_us) / 1000000) || '.' || LPAD(CAST(seen_us AS STRING), 6, '0') AS TIMESTAMP(6)),
  token, data, doc
FROM (
  SELECT id, e.`after`.big, e.`after`.item, e.`after`.price, e.`after`.ratio, e.`after`.paid, e.`after`.due,
    e.`after`.made, MOD(MOD(e.`after`.made, 1000000) + 1000000, 1000000) AS made_us,
    e.`after`.seen, MOD(MOD(e.`after`.seen, 1000000) + 1000000, 1000000) AS seen_us,
    e.`after`.token, e.`after`.data, e.`after`.doc
  FROM events e WHERE `after` IS NOT NULL
);
