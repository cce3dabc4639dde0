"""The ways to run a program: here, under QEMU, or over SSH."""
