apiVersion: v2
name: walferry
description: Carries PostgreSQL changes to Kafka as Avro or JSON, exactly once
version: 0.2.0
appVersion: 0.2.0
