"""What surrounds a row in an event, and how column types map: one package for each `format`."""
