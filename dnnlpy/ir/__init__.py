"""The intermediate representation of kernels, and its passes."""
