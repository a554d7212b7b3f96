"""One-node models whose inputs have free sizes."""

import numpy as np
from onnx import helper, numpy_helper


def free_node(op, inputs, opset=21, **attributes):
    """An input is None, a constant, or the type and shape of one of the model's inputs."""
    names = ["" if each is None else f"x{i}" for i, each in enumerate(inputs)]
    ports, constants = [], []
    for name, each in zip(names, inputs, strict=True):
        if isinstance(each, tuple):
            code = helper.np_dtype_to_tensor_dtype(np.dtype(each[0]))
            ports.append(helper.make_tensor_value_info(name, code, each[1:]))
        elif name:
            constants.append(numpy_helper.from_array(np.asarray(each), name))
    node = helper.make_node(op, names, ["y"], **attributes)
    result = helper.make_empty_tensor_value_info("y")
    graph = helper.make_graph([node], op, ports, [result], constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def port(array):
    return (array.dtype, *array.shape)
