"""Run a program here, under QEMU, or over SSH."""
