apiVersion: v2
name: walferry
description: Carries PostgreSQL changes to Kafka as Avro or JSON, exactly once
version: 0.1.0
appVersion: 0.1.0
