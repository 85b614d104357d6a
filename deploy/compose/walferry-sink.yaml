name: copy
postgres:
  dsn: postgresql://postgres@postgres/shop
  password: ${PGPASSWORD}
tables: [public.*]
format: debezium
encoding: json-with-schema
kafka:
  bootstrap_servers: kafka:9092
