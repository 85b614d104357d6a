"""Walferry carries PostgreSQL changes to Kafka as Avro or JSON, exactly once."""
