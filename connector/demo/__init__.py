"""The demo: a small shop, a connector that is killed, a table that is held, and a count."""
