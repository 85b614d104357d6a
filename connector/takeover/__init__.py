"""Continues topics that already have records: those of Debezium, or our own after their state was lost."""
