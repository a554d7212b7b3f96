"""The passes, one to a file. Each takes a graph and gives one that computes the same."""
