"""The ONNX front end. It checks a file, and writes its nodes as a graph for given input shapes.

Only `source.py` and what it imports need the `onnx` package. A saved model opens without it.
"""
