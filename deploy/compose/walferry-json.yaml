name: shop
postgres:
  dsn: postgresql://postgres@postgres/shop
  password: ${PGPASSWORD}
tables: [public.*]
kafka:
  bootstrap_servers: kafka:9092
encoding: json
http:
  listen: 0.0.0.0:9187
