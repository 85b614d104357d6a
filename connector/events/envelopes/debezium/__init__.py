"""`format: debezium`: a second table of plans for the same transcoder. docs/debezium.md lists what differs."""
