"""`format: native`: Walferry's own envelope and types."""
