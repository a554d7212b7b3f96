"""Image filters on the CPU, in one launch, with lanes along the rows.

A kernel sees three axes after the batch: z, y and the row x. A row may interleave channels, and
then its taps lie that many elements apart. A job streams the rows of a tile through its core's
cache: each source row is staged with its borders, filtered along z and along y against rings of
the rows before it, then filtered along x and stored.
"""
