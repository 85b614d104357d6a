"""Publishes the values of PostgreSQL's sequences, which the stream does not carry."""
