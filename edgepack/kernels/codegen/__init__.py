"""What every kernel is written with: TensorIR loops, vector arithmetic and NEON assembly."""
