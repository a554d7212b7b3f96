"""The reference: every problem in NumPy, summed in float64 and rounded once."""
