"""JSON: Walferry's own, and that of Kafka Connect's JsonConverter."""
