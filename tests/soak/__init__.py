"""Runs a connector for hours, and demands that what it uses stays flat. docs/testing.md has the method."""
