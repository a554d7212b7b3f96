"""dnnlpy against PyTorch, oneDNN, ONNX Runtime and OpenVINO: `python -m benchmarks --help`."""
