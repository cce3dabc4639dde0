"""The register-tiled matrix product that convolutions are made of."""
