"""What is delivered, what commits together, and where a restart goes on. Nothing here talks to a server."""
