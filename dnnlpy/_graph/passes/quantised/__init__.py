"""Passes that make a quantised graph work on its bytes. What does not fit stays as written."""
