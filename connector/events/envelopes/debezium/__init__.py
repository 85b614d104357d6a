"""`format: debezium`: Debezium's envelope and types, on the same transcoder. docs/debezium.md lists what differs."""
