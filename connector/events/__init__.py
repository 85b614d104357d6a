"""How a row becomes an event. Nothing here does I/O."""
