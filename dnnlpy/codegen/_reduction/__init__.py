"""What the CPU's and the GPUs' generators of reductions share.

A *row* is the set of elements that give one result, or that are normalised together. A short row is
finished by one launch. A long one is cut into *parts*: one launch gives a *state* for each part,
such as its sum, and the next *level* treats those states as the elements of a shorter row.
"""
