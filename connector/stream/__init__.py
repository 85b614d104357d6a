"""The replication stream on its way to records: whole transactions first, and then each change."""
