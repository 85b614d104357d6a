"""The status, the metrics and the health checks."""
