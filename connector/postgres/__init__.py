"""The adapters to PostgreSQL, and the connector's only importer of psycopg."""
