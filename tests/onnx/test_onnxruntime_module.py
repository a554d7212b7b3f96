"""`dnnlpy.onnxruntime`, beside the package whose place it takes."""

import queue
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import floats, noise, parsed, plans_made
from tolerances import F32_SUM

import dnnlpy as dn
from dnnlpy import onnxruntime as ours

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.fixture(scope="module")
def content():
    model = parsed(
        """(float[N,?,3] x, float s, float[3] w, seq(float[2]) q, optional(int64[2]) o,
            float[-1] d)
            => (float[] y, float[A,B,C] z, seq(float[2]) t, bool has, int64[?,?] places) {
            scaled = Mul(x, s)
            y = Add(scaled, w)
            z = Relu(x)
            t = SequenceErase(q)
            has = OptionalHasElement(o)
            places = NonZero(d)
        }""",
        w=floats(1, 2, 3),
    )
    model.producer_name, model.doc_string = "maker", "text"
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    return model.SerializeToString()


def feed(**changes):
    inputs = {"x": noise(2, 4, 3), "s": np.array(2, "f"), "q": [noise(2), -noise(2)]}
    return inputs | {"d": floats(0, 1, 2)} | changes


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found.astype("d"), expected.astype("d"), F32_SUM, F32_SUM)


@pytest.mark.parametrize("sizes", [{}, {"N": 2}])
def test_it_describes_a_model_as_onnx_runtime_does(content, sizes):
    def description(module):
        options = module.SessionOptions()
        for item in sizes.items():
            options.add_free_dimension_override_by_name(*item)
        session = module.InferenceSession(content, options)
        lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        meta = session.get_modelmeta()
        return (
            [[(each.name, each.type, each.shape) for each in arguments] for arguments in lists],
            {name: getattr(meta, name) for name in ours.ModelMetadata.__annotations__},
            session.get_providers(),
        )

    assert description(ours) == description(onnxruntime)


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        (None, {}),
        (["z", "y", "z"], {"o": np.array([1, 2])}),
        (["y"], {"w": floats(7, 8, 9)}),
        (["y"], {"s": floats(3)}),
        ([], {"x": noise(1, 1, 3).tolist()}),
    ],
)
def test_it_runs_as_onnx_runtime_does(content, tmp_path, names, changes):
    (tmp_path / "m.onnx").write_bytes(content)
    results = (
        module.InferenceSession(tmp_path / "m.onnx").run(names, feed(**changes))
        for module in (ours, onnxruntime)
    )
    assert_same(*results)


@pytest.mark.parametrize(
    ("names", "inputs", "message"),
    [
        (["no"], feed(), "no output 'no'"),
        (None, feed(no=noise(1)), "no input 'no'"),
        (None, {"s": noise()}, "'x' is missing"),
        (None, feed(x=np.ones((1, 1, 3))), "float64"),
        (None, feed(x=noise(3)), "has shape"),
    ],
)
def test_a_wrong_feed(content, names, inputs, message):
    with pytest.raises(ValueError, match=message):
        ours.InferenceSession(content).run(names, inputs)


def test_it_has_all_options_and_refuses_those_that_would_change_results(content):
    for name in ("SessionOptions", "RunOptions"):
        theirs, own = (getattr(module, name)() for module in (onnxruntime, ours))
        for field in (each for each in dir(theirs) if each[0] != "_"):
            default = getattr(theirs, field)
            assert callable(default) or getattr(own, field) == getattr(default, "value", default)
    options = ours.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    for refused in (
        lambda: options.add_session_config_entry("session.set_denormal_as_zero", "1"),
        lambda: options.add_initializer("w", ours.OrtValue.ortvalue_from_numpy(noise(3))),
        lambda: options.register_custom_ops_library("ops.so"),
    ):
        with pytest.raises(dn.UnsupportedError):
            refused()
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        ours.InferenceSession(content, options, ["CUDAExecutionProvider", "CPUExecutionProvider"])


def test_the_threads_are_those_of_the_session():
    model = parsed("(float[512,512] x) => (float[512,512] y) { y = Relu(x) }").SerializeToString()
    workers = []
    for count in (1, 0):
        session = ours.InferenceSession(model, ours.SessionOptions(intra_op_num_threads=count))
        with plans_made() as plans:
            session.run(None, {"x": noise(512, 512)})
        workers += [plans[0].planned[0].placed.plan.launches[0].groups[0]]
    assert workers[0] == 1 and (workers[1] > 1 or dn.get_num_threads() == 1)


def test_bound_arrays_and_a_callback(content):
    session = ours.InferenceSession(content)
    y, z = session.run(["y", "z"], inputs := feed())
    binding, out = session.io_binding(), np.empty_like(y)
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    binding.bind_input("x", "cpu", 0, np.float32, inputs["x"].shape, inputs["x"].ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, out.shape, out.ctypes.data)
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    assert_same([out, *binding.copy_outputs_to_cpu()], [y, y, z])
    answers = queue.Queue()
    session.run_async(["y"], inputs, lambda *answer: answers.put(answer), "mine")
    (found,), *rest = answers.get(timeout=60)
    assert_same(found, y)
    assert rest == ["mine", ""]


def test_terminate_ends_an_endless_loop():
    model = parsed("""(float[2] x) => (float[2] y) {
        y = Loop(, , x) <body = g (int64 i, bool c, float[2] h) => (bool c, float[2] h) {}>
    }""")
    options = ours.RunOptions()
    threading.Timer(0.2, setattr, [options, "terminate", True]).start()
    with pytest.raises(ValueError, match="terminate"):
        ours.InferenceSession(model.SerializeToString()).run(None, {"x": noise(2)}, options)


def test_an_unchanged_program_gets_this_module(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    (tmp_path / "helper.py").write_text("from onnxruntime import InferenceSession")
    (tmp_path / "program.py").write_text("""if __name__ == "__main__":
        import importlib.util, sys
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
        from helper import InferenceSession
        assert importlib.util.find_spec("onnxruntime") and onnxruntime.get_device() == "CPU"
        try:
            InferenceSession("absent.onnx")
        except NoSuchFile:
            print(InferenceSession.__module__, InferenceSession(sys.argv[1]).get_inputs()[0].name)
    """)
    command = [sys.executable, "-m", "dnnlpy.onnxruntime", tmp_path / "program.py"]
    done = subprocess.run([*command, tmp_path / "m.onnx"], capture_output=True, text=True)
    assert done.stdout.split() == ["dnnlpy.onnxruntime._session", "x"], done.stderr
