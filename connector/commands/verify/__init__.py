"""`walferry verify`: compares topics with their tables, and has the connector repair what differs."""
