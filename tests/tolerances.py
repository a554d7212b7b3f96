"""The errors that tests allow, by type and by kind of computation.

A level is relative to the expected value, or absolute for data of about unit size. Exact results
are compared for equality, and need no level.
"""

F64_ROUNDING = 1e-15  # a few roundings
F64_FUNCTION = 1e-13  # exp, erf, a softmax
F64_SUM = 1e-12  # a convolution, a product, a reduction
F64_MODEL = 1e-9  # several operators in a row

F32_ROUNDING = 2e-7  # a few roundings, as in a long sum whose blocks are added in float64
F32_FUNCTION = 1e-6  # one function, an interpolation, an average of a few terms
F32_NORM = 2e-6  # a norm, a softmax, an attention, a chain of functions
F32_SUM = 1e-5  # a convolution or product of few terms
F32_MODEL = 1e-4  # many terms, Winograd, several layers
F32_LARGE = 1e-3  # absolute, for results far above unit size

F16_ROUNDING = 2e-3  # a few roundings
BF16_ROUNDING = 2**-8  # one rounding
BF16_MODEL = 2e-2  # a rounding after each of several operators
