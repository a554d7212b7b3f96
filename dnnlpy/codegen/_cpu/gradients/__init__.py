"""The gradients of a convolution's weights and bias."""
