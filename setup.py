"""Builds the compiled transcoder. Everything else is in pyproject.toml."""

from Cython.Build import cythonize
from setuptools import Extension, setup

extension = Extension("connector._native.transcoder", ["connector/_native/transcoder.pyx"])
(transcoder,) = cythonize([extension], build_dir="build")
# Without a compiler the install still succeeds, and the readable twin runs instead.
transcoder.optional = True

setup(ext_modules=[transcoder])
