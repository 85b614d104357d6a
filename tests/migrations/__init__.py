"""Random DDL and DML against real servers, with a judge after each round. See docs/testing.md."""
