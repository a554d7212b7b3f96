"""Products with matrices of few bits, which are read in their packed form."""
