"""All Cython: the compiled twins of the transcoder and the fingerprinter, and a fast way to read from libpq."""
