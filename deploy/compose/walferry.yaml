name: shop
postgres:
  dsn: postgresql://postgres@postgres/shop
  password: ${PGPASSWORD}
tables: [public.*]
kafka:
  bootstrap_servers: kafka:9092
schema_registry:
  url: http://registry:8080/apis/ccompat/v6
http:
  listen: 0.0.0.0:9187
