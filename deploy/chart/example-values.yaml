secretName: walferry
shared:
  postgres:
    dsn: postgresql://cdc@db1.example.com,db2.example.com/shop
    password: ${file:/run/secrets/walferry/postgres}
  kafka:
    bootstrap_servers: kafka.example.com:9092
  schema_registry:
    url: http://registry.example.com:8081
connectors:
  orders:
    tables: [public.orders, public.order_lines]
    sequences: [owned]
  sales:
    tables: [sales.*]
    on_bad_row: dead_letter
