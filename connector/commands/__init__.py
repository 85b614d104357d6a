"""The work of each command but `run`, apart from its arguments and printing."""
