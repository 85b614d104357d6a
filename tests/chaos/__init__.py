"""The fault campaign on real servers. docs/testing.md has the method."""
