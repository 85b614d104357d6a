"""Walferry carries PostgreSQL changes to Kafka as Avro, exactly once."""
