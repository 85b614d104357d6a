"""Fuzzes the compiled module with atheris, under AddressSanitizer. docs/testing.md has the method."""
