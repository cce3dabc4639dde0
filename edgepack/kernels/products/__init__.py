"""Products of two computed matrices, and attention, on the register tiles of `gemm`."""
