"""Backfills, which send the rows that a table has, and sweeps, which delete those that it has lost."""
