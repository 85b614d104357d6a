"""Which tables are captured, how their columns map, and what follows when a table or its topic changes."""
