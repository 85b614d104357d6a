"""Fuzzes the parsers and writers with atheris, under AddressSanitizer. docs/testing.md has the method."""
