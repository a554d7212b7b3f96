"""The functions. Each checks its options, names its arrays, and hands both to `call`.

All take `dtype` (the result's type), `out` (where to put it) and `device`. The spatial ones take
`layout`, and the forward ones `post_ops`. A result is the same kind of array as the first argument.
"""
