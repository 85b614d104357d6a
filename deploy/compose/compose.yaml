# A stack to try things on. It keeps nothing: `docker compose down --volumes` and `up` begin afresh.
# For JSON with no registry, add `--file compose.yaml --file json.yaml`.
# To see a table arrive in a second database, add `--profile sink`.
name: walferry

services:
  postgres:
    image: postgres:18
    command: [-c, wal_level=logical, -c, max_slot_wal_keep_size=4GB]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: shop
    configs:
      - {source: tables, target: /docker-entrypoint-initdb.d/tables.sql}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.3.2
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1

  registry:
    image: apicurio/apicurio-registry-mem:2.3.1.Final

  # It waits for Kafka and the registry by itself.
  walferry: &walferry
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    depends_on:
      postgres: {condition: service_healthy}
      kafka: {condition: service_started}
      registry: {condition: service_started}
    environment:
      PGPASSWORD: shop
    volumes:
      - ./walferry.yaml:/etc/walferry/walferry.yaml:ro
    ports:
      - 127.0.0.1:9187:9187
    read_only: true
    mem_limit: 256m
    restart: unless-stopped

  # Connect's sinks need Debezium's format, so they get a connector of their own.
  walferry-sink:
    <<: *walferry
    profiles: [sink]
    depends_on:
      postgres: {condition: service_healthy}
    volumes:
      - ./walferry-sink.yaml:/etc/walferry/walferry.yaml:ro
    ports: []

  copy:
    profiles: [sink]
    image: postgres:18
    environment:
      POSTGRES_DB: copy
      POSTGRES_PASSWORD: copy-password

  sink:
    profiles: [sink]
    image: quay.io/debezium/connect:3.5
    depends_on: [kafka, copy]
    entrypoint: [sh, -c]
    # The recipe reads the topics under the prefix `shop`, and here they are under `copy`.
    command:
      - sed 's/"shop/"copy/' /jdbc.json > /tmp/jdbc.json && exec /kafka/bin/connect-standalone.sh /worker.properties /tmp/jdbc.json
    volumes:
      - ../sinks/jdbc.json:/jdbc.json:ro
    configs:
      - {source: worker, target: /worker.properties}
    restart: unless-stopped

configs:
  worker:
    content: |
      bootstrap.servers=kafka:9092
      plugin.path=/kafka/connect
      offset.storage.file.filename=/tmp/offsets
      key.converter=org.apache.kafka.connect.json.JsonConverter
      value.converter=org.apache.kafka.connect.json.JsonConverter
  tables:
    content: |
      CREATE TABLE orders (id serial PRIMARY KEY, item text NOT NULL, price numeric(10,2));
      INSERT INTO orders (item, price) VALUES ('teapot', 24.50);
