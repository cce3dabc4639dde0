"""Kernels in TensorIR. Each family has a package, and `schedules` chooses among them."""
