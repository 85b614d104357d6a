"""`walferry import-debezium`: a Debezium connector's properties become our config."""
