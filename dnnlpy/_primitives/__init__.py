"""Joins the public functions and objects to the problems, the generators and the runtime."""
