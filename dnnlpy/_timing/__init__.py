"""Timing of problems, and the search for a convolution's fastest schedule."""
