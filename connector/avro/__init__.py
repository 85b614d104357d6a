"""How a row is represented in Avro. Nothing here does I/O."""
