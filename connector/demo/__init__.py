"""The demo: a small shop, a connector that is killed, and a count."""
