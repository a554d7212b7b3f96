import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dnnlpy as dn


def integers(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_same(lazy, whole):
    """Every chunk must also be what the lazy array says it is."""
    if isinstance(whole, tuple):
        for pair in zip(lazy, whole, strict=True):
            assert_same(*pair)
        return
    assert isinstance(lazy, da.Array)
    lazy = lazy.persist(scheduler="sync")
    graph = lazy.dask
    for index in np.ndindex(*lazy.numblocks):
        block = graph[lazy.name, *index]
        assert block.shape == tuple(sizes[i] for sizes, i in zip(lazy.chunks, index, strict=True))
        assert block.dtype == lazy.dtype
    assert_array_equal(lazy.compute(scheduler="sync"), whole, strict=True)


@st.composite
def chunked(draw, x):
    edges = [draw(st.lists(st.integers(0, n), max_size=3 if n > 2 else 1)) for n in x.shape]
    chunks = [np.diff([0, *sorted(e), n]).tolist() for e, n in zip(edges, x.shape, strict=True)]
    return da.from_array(x, tuple(map(tuple, chunks)))


@st.composite
def windows(draw):
    rank = draw(st.sampled_from([1, 1, 2, 2, 3]))

    def each(values):
        return draw(st.tuples(*[values] * rank))

    amount = st.integers(-2, 6)
    padding = draw(st.sampled_from(["same", "valid", 1, None, None, None]))
    options = {
        "stride": each(st.integers(1, 4)),
        "dilation": each(st.integers(1, 3)),
        "padding": padding or each(st.tuples(amount, amount)),
    }
    return each(st.integers(1, 24 // rank)), each(st.integers(1, 4)), options


def whole_result(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except ValueError as error:
        assume("spans" not in str(error))
        raise


# The cutting is the same for every device, and the reference needs no build for each window.
@settings(max_examples=60)
@given(windows(), st.sampled_from([1, 2, 6]), st.data())
def test_any_convolution_in_any_chunks(window, groups, data):
    extents, kernel, options = window
    x, w = integers((2, 6, *extents)), integers((12, 6 // groups, *kernel), seed=1)
    options |= {"groups": groups, "device": "reference"}
    whole = whole_result(dn.conv, x, w, integers(12), **options)
    assert_same(dn.conv(data.draw(chunked(x)), w, integers(12), **options), whole)


@settings(max_examples=120)
@given(windows(), st.booleans(), st.sampled_from(["max", "padded", "real"]), st.data())
def test_any_pooling_in_any_chunks(window, ceil_mode, kind, data):
    extents, kernel, options = window
    x = integers((1, 2, *extents))
    pool = dn.max_pool if kind == "max" else dn.avg_pool
    options |= {"ceil_mode": ceil_mode, "device": "reference"}
    options |= {"return_indices": True} if kind == "max" else {"count_include_pad": kind != "real"}
    whole = whole_result(pool, x, kernel, **options)
    assert_same(pool(data.draw(chunked(x)), kernel, **options), whole)


@pytest.mark.parametrize(("channels", "groups"), [(5, 1), (6, 6), (12, 4)])
def test_direct_gives_the_whole_arrays_bits(device, channels, groups):
    x, w = normal((2, channels, 19, 23)), normal((channels, channels // groups, 3, 3), seed=1)
    options = {"padding": (1, (9, 2)), "groups": groups, "algorithm": "direct", "device": device}
    lazy = da.from_array(x, (1, 1, (9, 10), (4, 1, 6, 6, 6)))
    assert_same(dn.conv(lazy, w, **options), dn.conv(x, w, **options))


@pytest.mark.parametrize(
    ("pool", "option"), [(dn.max_pool, "return_indices"), (dn.avg_pool, "count_include_pad")]
)
def test_pooling_with_overhang_and_chunks_of_padding(device, pool, option):
    x = normal((1, 3, 12, 14))
    options = {"stride": 2, "padding": ((9, 1), 1), "ceil_mode": True, option: True}
    lazy = da.from_array(x, (1, 3, 4, (7, 1, 6)))
    assert_same(pool(lazy, 3, device=device, **options), pool(x, 3, device=device, **options))


@pytest.mark.parametrize("wrap", [np.asarray, lambda a: da.from_array(a, 5)], ids=["numpy", "dask"])
def test_quantisation_and_post_ops_are_cut_with_the_result(wrap):
    x, w = integers((2, 8, 9, 12), np.int8), integers((12, 2, 3, 3), np.int8, 1)
    quant = dn.Quant(0.5, np.arange(1, 13) / 8, 2, np.arange(8), np.arange(12) % 3, np.arange(12))

    def run(x, wrap):
        post_ops = [
            dn.post.add(wrap(integers((2, 12, 9, 12), seed=2))),
            dn.post.prelu(wrap(integers(12, seed=3))),
            dn.post.sub(wrap(integers(12, seed=4))),
            dn.post.mul(2),
            dn.post.select(wrap(integers((12, 1, 1))), wrap(integers((9, 1)) > -3)),
        ]
        options = {"padding": 1, "groups": 4, "quant": quant, "post_ops": post_ops}
        return dn.conv(x, wrap(w), wrap(integers(12)), dtype="int8", device="reference", **options)

    lazy = run(da.from_array(x, (1, 4, 4, 7)), wrap)
    assert lazy.chunks[1] == (6, 6)
    assert_same(lazy, run(x, np.asarray))


@pytest.mark.parametrize("dtype", [np.int64, np.float16, ml_dtypes.bfloat16, ">f4"])
def test_types_follow_the_rules_for_whole_arrays(dtype):
    x, w = integers((1, 1, 9), dtype), [[[1, 2]]]
    lazy = dn.conv(da.from_array(x, 4), w, device="reference")
    assert_same(lazy, dn.conv(x, w, device="reference"))


@pytest.mark.parametrize("shape", [(0, 2, 5), (2, 0, 5), (2, 2, 0)])
def test_empty_arrays(shape):
    x, w = integers(shape), integers((3, shape[1], 2))
    options = {"bias": integers(3), "padding": 2, "device": "reference"}
    assert_same(dn.conv(da.from_array(x, 2), w, **options), dn.conv(x, w, **options))


def test_results_of_different_calls_do_not_share_keys():
    x, w = da.from_array(integers((1, 1, 8)), 4), integers((1, 1, 3))
    first = dn.conv(x, w, device="reference")
    expected = first.compute()
    w *= 2
    second = dn.conv(x, w, device="reference")
    third = dn.conv(x, w, post_ops=[dn.post.linear(2)], device="reference")
    assert_array_equal(da.compute(first, second, third), [expected, 2 * expected, 4 * expected])


def unreadable(shape, chunks):
    def fail(block):
        raise AssertionError("a chunk was computed")

    return da.empty(shape, chunks=chunks).map_blocks(fail, meta=np.empty((0,) * len(shape), "f4"))


def test_a_volume_of_terabytes_gives_a_small_graph_and_keeps_its_chunks():
    x = unreadable((1, 1, 8000, 8000, 8000), 1000)
    y = dn.conv(x, np.ones((1, 1, 5, 5, 5)), padding="same")
    assert y.chunks == x.chunks
    assert len(y.dask) - len(x.dask) <= 10 * x.npartitions
    assert max(dn.max_pool(x, 2, padding=3000).chunksize) == 500


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"groups": 2}, ValueError, "channels"),
        ({"dilation": 9}, ValueError, "spans"),
        ({"bias": np.ones(3)}, ValueError, "bias"),
        ({"post_ops": [dn.post.add(da.ones(5))]}, ValueError, "broadcast"),
        ({"post_ops": [dn.post.sum()]}, ValueError, "lazy"),
        ({"out": np.ones((1, 4, 6, 6))}, ValueError, "lazy"),
        ({"quant": dn.Quant(src_zero_point=1)}, TypeError, "integer"),
        ({"algorithm": "winograd", "dilation": 2, "stride": 3}, ValueError, "winograd"),
        ({"device": "no such thing"}, dn.DeviceError, "no such thing"),
        ({"device": 3}, TypeError, "device"),
    ],
)
def test_wrong_arguments_raise_at_once(options, error, message):
    with pytest.raises(error, match=message):
        dn.conv(unreadable((1, 2, 8, 8), 4), np.ones((4, 2, 3, 3)), **options)


def test_unusable_sources_raise_at_once():
    x = da.ones((4, 2, 8), chunks=2)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dn.max_pool(x[x[:, 0, 0] > 0], 2)
    with pytest.raises(TypeError, match="complex"):
        dn.max_pool(x.astype(complex), 2)
    with pytest.raises(TypeError, match="masked"):
        dn.max_pool(da.ma.masked_less(x, 0), 2)


def test_tasks_are_written_only_when_needed():
    x = unreadable((1, 1, 3200, 3200, 3200), 100)
    y = dn.conv(x, np.ones((1, 1, 3, 3, 3)), padding="same")
    ours = [layer for name, layer in y.dask.layers.items() if name.startswith(("conv", "halo"))]
    assert len(ours) == 4 and not any(layer.is_materialized() for layer in ours)


def test_the_same_with_query_planning(python):
    """Dask reads the setting once, so this file's tests run again in another process."""
    chosen = "any_ or quantisation or types or empty or share_keys or wrong_arguments"
    script = f"""
    import sys, dask.array, pytest
    assert hasattr(dask.array.ones(1), "expr")
    sys.exit(pytest.main([{__file__!r}, "-q", "-k", {chosen!r}]) and "a test failed")
    """
    python(script, DASK_ARRAY__QUERY_PLANNING="True")


def test_tasks_ignore_the_one_openmp_thread_of_their_workers(python):
    script = """
    import dask.array as da, dnnlpy as dn
    from dnnlpy._primitives import dispatch
    from dnnlpy._runtime import machine

    machine.usable_cores = lambda: 7
    call = dispatch.call
    dispatch.call = lambda *arguments: print(dn.get_num_threads()) or call(*arguments)
    dn.max_pool(da.ones((1, 1, 4)), 2, device="reference").compute()
    print(dn.get_num_threads())
    """
    unset = {"DNNLPY_NUM_THREADS": None, "DPCPP_CPU_NUM_CUS": None}
    assert python(script, OMP_NUM_THREADS="1", **unset).stdout.split() == ["7", "1"]
