"""How an event is written as bytes, and read back: one package for each encoding."""
