"""A model over Dask's arrays and bags, on a cluster of processes."""

import operator
import os
import pickle
import signal
import time

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import onnx.parser
from dask.base import tokenize
from distributed import Client, LocalCluster, as_completed
from tolerances import F32_MODEL

import dnnlpy as dn

W = np.random.default_rng(0).standard_normal((512, 512), np.float32) / 16
X = np.random.default_rng(1).standard_normal((96, 512), np.float32)


def product(w=W, **options):
    text = "g (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    return dn.load(model, **options)


def test_tokens_follow_the_content_and_the_options():
    model = product()
    assert tokenize(model) == tokenize(product()) == tokenize(pickle.loads(pickle.dumps(model)))
    others = [model, product(W + 1), product(algorithm="direct"), product(device="reference")]
    assert len(set(map(tokenize, others))) == len(others)


def test_a_model_is_sent_and_planned_once_and_survives_a_killed_worker(device, tmp_path):
    def count_work():
        from dnnlpy import _load
        from dnnlpy._model.segment import Segment

        os.environ["DNNLPY_MODEL_CACHE_MIB"] = "0"
        _load.events = events = []
        unpickled, plan = _load.unpickled, Segment._plan
        _load.unpickled = lambda *given: events.append("received") or unpickled(*given)
        _load.unpickled.__module__, _load.unpickled.__qualname__ = _load.__name__, "unpickled"
        Segment._plan = lambda *given: events.append("planned") or plan(*given)

    def counts(event):
        return sorted(client.run(lambda: dn._load.events.count(event)).values())

    def slowly(model, x):
        time.sleep(0.1)
        return model(x)

    model, x = product(device=device, threads=1), da.from_array(X, (8, 512))
    shared, meta = dask.delayed(model), X[:0, :0]
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None,
        local_directory=tmp_path,
    )  # fmt: skip
    with cluster, Client(cluster) as client:
        client.amm.stop()  # or else it drops the copy of a worker that has been idle for a moment
        client.run(count_work)
        results = [da.map_blocks(operator.call, shared, x, meta=meta).compute()]
        assert max(counts("received")) == 1
        results.append(x.map_blocks(model, meta=meta).compute())
        bag = db.from_sequence(np.split(X, 12), npartitions=4)
        results.append(np.concatenate(db.map(operator.call, shared, bag).compute()))
        assert counts("planned") == [1, 1]

        pids = client.run(os.getpid).values()
        futures = client.compute([dask.delayed(slowly)(shared, rows) for rows in np.split(X, 12)])
        next(iter(as_completed(futures)))
        os.kill(min(pids), signal.SIGKILL)
        assert not all(future.done() for future in futures)
        results.append(np.concatenate(client.gather(futures)))
    for result in results:
        np.testing.assert_allclose(result, X @ W, F32_MODEL, F32_MODEL)
