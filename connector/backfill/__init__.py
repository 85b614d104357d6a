"""Reads tables beside the stream: backfills, sweeps, and the large values that an update did not carry."""
