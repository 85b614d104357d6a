"""The adapters to Kafka."""
