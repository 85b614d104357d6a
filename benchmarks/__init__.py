"""Walferry beside Debezium, on the same WAL, broker and registry. docs/benchmarks.md has the method."""
