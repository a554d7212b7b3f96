"""The ONNX front end. It checks a file, and writes its nodes as a graph for given input shapes."""

from .source import read

__all__ = ["read"]
