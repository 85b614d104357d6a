"""`format: debezium`: Debezium's envelope and types, on the same transcoder. See docs/debezium-reference.md."""
