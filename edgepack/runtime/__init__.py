"""Hold the C runtime, its Python wrapper, and the toolchain that builds it."""
