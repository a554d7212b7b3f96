"""The OpenCL C library and the tuned tables."""
