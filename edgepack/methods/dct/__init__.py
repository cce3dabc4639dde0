"""CNNpack (Wang et al., NIPS 2016) stores weights as sparse, quantised DCT coefficients."""
