"""Every write to a weight's memory is noticed, whether Linux tracks the writes or not."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dnnlpy.torch as dt
from dnnlpy._interop.torch_changes import Fingerprint
from dnnlpy._runtime import loader

PAGE = mmap.PAGESIZE
SIZE = 64 * PAGE
MIDDLE = 31 * PAGE
CHECKS_TO_REST = 5  # after these, an unchanged tensor is tracked
SYS_USERFAULTFD = 323
libc = ctypes.CDLL(None)


def linux_can_track():
    """Asks Linux itself for UFFD_FEATURE_WP_ASYNC. Old kernels and most containers refuse."""
    if (descriptor := libc.syscall(SYS_USERFAULTFD, 1)) < 0:
        return False
    api = (ctypes.c_uint64 * 3)(0xAA, 1 << 15, 0)
    status = libc.ioctl(descriptor, ctypes.c_ulong(0xC018AA3F), api)
    os.close(descriptor)
    return status == 0


@pytest.fixture(params=["tracked", "hashed"])
def tracks(request, monkeypatch):
    """Runs the test both ways, and tells whether writes are tracked."""
    monkeypatch.setenv("DNNLPY_TRACK_WRITES", str(int(request.param == "tracked")))
    return request.param == "tracked" and linux_can_track()


def rested(tensor):
    fingerprint = Fingerprint([tensor])
    assert all(fingerprint.matches([tensor]) for _ in range(CHECKS_TO_REST))
    return fingerprint


def is_read(fingerprint, tensor):
    """Whether a check of the unchanged tensor has to hash it."""
    before = loader.native().bytes_hashed()
    assert fingerprint.matches([tensor])
    return loader.native().bytes_hashed() > before


def private_memory(size=SIZE):
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory[:] = b"\1" * size
    return memory, torch.frombuffer(memory, dtype=torch.uint8)


@pytest.fixture
def file(tmp_path):
    with open(tmp_path / "weights", "w+b", buffering=0) as opened:
        opened.write(b"\1" * SIZE)
        yield opened


def mapped(file, flags):
    memory = mmap.mmap(file.fileno(), SIZE, flags)
    return memory, torch.frombuffer(memory, dtype=torch.uint8)


@pytest.mark.parametrize("size", [1, PAGE, 4 * PAGE, 5 * PAGE - 1, 9 * PAGE + 77])
@pytest.mark.parametrize("start", [PAGE, PAGE + 5, 2 * PAGE - 1])
def test_a_byte_counts_if_and_only_if_it_is_the_tensors(tracks, start, size):
    _, whole = private_memory()
    tensor, array = whole[start : start + size], whole.numpy()
    page_ends = [page + side for page in range(PAGE, 13 * PAGE, PAGE) for side in (-1, 0)]
    for place in (start - 1, start, start + size // 2, start + size - 1, start + size, *page_ends):
        fingerprint = rested(tensor)
        array[place] ^= 0x80
        assert fingerprint.matches([tensor]) == (not start <= place < start + size)


def test_every_word_of_a_page_counts_and_so_does_their_order(tracks):
    tensor = private_memory()[1][: 4 * PAGE]
    words = tensor.numpy().view(np.uint64)
    for place in range(PAGE // 8):
        fingerprint = Fingerprint([tensor])
        words[place] ^= np.uint64(1 << place % 64)
        assert not fingerprint.matches([tensor])
    fingerprint = Fingerprint([tensor])
    words[[0, 1]] = words[[1, 0]]
    assert not fingerprint.matches([tensor])


def test_a_resting_tensor_is_not_read_and_a_write_of_equal_values_is_no_change(tracks):
    _, tensor = private_memory()
    fingerprint = rested(tensor)
    assert is_read(fingerprint, tensor) != tracks
    tensor.fill_(1)
    assert is_read(fingerprint, tensor)
    assert is_read(fingerprint, tensor) != tracks
    tensor.numpy()[MIDDLE] = 2
    assert not fingerprint.matches([tensor])


def write_in_a_thread(memory, address):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ctypes.memset, address, 2, 1).result()


def write_in_a_system_call(memory, address):
    with open("/dev/zero", "rb", buffering=0) as zeros:
        assert zeros.readinto(memoryview(memory)[MIDDLE : MIDDLE + 8]) == 8


def discard(memory, address):
    memory.madvise(mmap.MADV_DONTNEED, MIDDLE, PAGE)


def map_anew(memory, address):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10  # MAP_FIXED
    libc.mmap(ctypes.c_void_p(address), ctypes.c_size_t(PAGE), 3, flags, -1, ctypes.c_long(0))


@pytest.mark.parametrize("is_read_first", [False, True])
@pytest.mark.parametrize("edit", [write_in_a_thread, write_in_a_system_call, discard, map_anew])
def test_changes_that_pytorch_has_no_part_in(tracks, edit, is_read_first):
    memory, tensor = private_memory()
    fingerprint = rested(tensor)
    edit(memory, tensor.data_ptr() + MIDDLE)
    if is_read_first:
        assert tensor[MIDDLE] != 1
    assert not fingerprint.matches([tensor])


def test_huge_pages_and_pages_that_were_never_written(tracks):
    huge = 2**21
    memory = mmap.mmap(-1, 3 * huge, mmap.MAP_PRIVATE)
    libc.madvise(ctypes.byref(ctypes.c_char.from_buffer(memory)), 3 * huge, mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(memory, dtype=torch.uint8)
    start = -tensor.data_ptr() % huge
    tensor[start : start + huge] = 1
    for edit in (
        lambda: memory.madvise(mmap.MADV_DONTNEED, start, huge),
        lambda: tensor[start + huge + 9].fill_(1),
    ):
        fingerprint = rested(tensor)
        assert is_read(fingerprint, tensor) != tracks
        edit()
        assert not fingerprint.matches([tensor])


def test_watchers_of_the_same_pages_do_not_hide_a_write_from_each_other(tracks):
    """Watchers come, go, check and rest in a random order, while bytes change."""
    random, (_, whole) = np.random.default_rng(0), private_memory()
    views = [whole, whole[:], whole[: 40 * PAGE], whole[20 * PAGE + 3 :], whole[MIDDLE:][:PAGE]]
    watchers, outcomes = {}, set()
    for step in range(3000):
        index, action = random.integers(len(views)), random.random()
        view = views[index]
        if action < 0.05:
            place = random.integers(SIZE)
            whole.numpy()[place] = whole.numpy()[place] % 255 + step % 2
        elif action < 0.1:
            watchers.pop(index, None)
        elif index not in watchers:
            watchers[index] = Fingerprint([view]), view.numpy().tobytes()
        else:
            fingerprint, contents = watchers[index]
            is_same = view.numpy().tobytes() == contents
            assert fingerprint.matches([view]) == is_same
            outcomes.add(is_same)
            if not is_same:
                del watchers[index]
    assert outcomes == {False, True}


def test_shared_memory_that_is_written_through_another_mapping(tracks, file):
    (_, tensor), (other, _) = mapped(file, mmap.MAP_SHARED), mapped(file, mmap.MAP_SHARED)
    fingerprint = rested(tensor)
    other[MIDDLE] = 2
    assert not fingerprint.matches([tensor])


def rewrite(file, memory):
    os.pwrite(file.fileno(), b"\2", MIDDLE)


def truncate_and_rewrite(file, memory):
    file.truncate(0)
    os.pwrite(file.fileno(), b"\2" * SIZE, 0)


def discard_and_rewrite(file, memory):
    memory.madvise(mmap.MADV_DONTNEED, MIDDLE, PAGE)
    rewrite(file, memory)


def write_to_the_mapping(file, memory):
    memory[MIDDLE] = 2


@pytest.mark.parametrize(
    "edit", [rewrite, truncate_and_rewrite, discard_and_rewrite, write_to_the_mapping]
)
def test_a_private_mapping_of_a_file(tracks, file, edit):
    """This is how safetensors and `torch.load(mmap=True)` hold weights."""
    memory, tensor = mapped(file, mmap.MAP_PRIVATE)
    fingerprint = rested(tensor)
    assert is_read(fingerprint, tensor) != tracks
    edit(file, memory)
    is_same = bool((tensor == 1).all())
    assert is_same == (tracks and edit is rewrite)  # tracked pages are copies of the file's
    assert fingerprint.matches([tensor]) == is_same


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_read_only_mapping_of_a_file(tracks, file):
    memory = mmap.mmap(file.fileno(), SIZE, mmap.MAP_PRIVATE, mmap.PROT_READ)
    tensor = torch.frombuffer(memory, dtype=torch.uint8)
    fingerprint = rested(tensor)
    rewrite(file, memory)
    assert not fingerprint.matches([tensor])


@pytest.mark.parametrize("is_pinned_first", [False, True])
def test_pages_that_io_uring_has_pinned_are_always_read(is_pinned_first):
    """Linux writes to a registered buffer without the page tables. A sandbox may forbid that."""
    _, tensor = private_memory(8 * PAGE)
    fingerprint = None if is_pinned_first else rested(tensor)
    ring = libc.syscall(425, 1, ctypes.create_string_buffer(120))  # io_uring_setup
    buffer = (ctypes.c_size_t * 2)(tensor.data_ptr(), tensor.nbytes)
    is_pinned = libc.syscall(427, ring, 0, buffer, 1) == 0  # IORING_REGISTER_BUFFERS
    fingerprint = fingerprint or rested(tensor)
    were_read = [is_read(fingerprint, tensor) for _ in range(2)]
    libc.syscall(427, ring, 1, None, 0)  # IORING_UNREGISTER_BUFFERS
    libc.close(ring)
    assert were_read == [is_pinned or not linux_can_track()] * 2


def test_forked_children_and_a_sandbox_that_forbids_tracking(python):
    script = f"""
        import ctypes, mmap, os, struct, types
        import numpy as np
        from dnnlpy._runtime import loader

        def rested(array):
            tensors = [types.SimpleNamespace(data_ptr=lambda: array.ctypes.data)]
            snapshot = loader.native().Snapshot(tensors, [array.nbytes], [True])
            assert all(snapshot.matches(tensors) for _ in range({CHECKS_TO_REST}))
            return lambda: snapshot.matches(tensors)

        def forbid_userfaultfd():
            steps = [(0x20, 0, 0, 0), (0x15, 0, 1, {SYS_USERFAULTFD})]  # load the call, and compare
            steps += [(6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]  # return EPERM, or allow
            code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in steps))
            libc, program = ctypes.CDLL(None), struct.pack("HP", 4, ctypes.addressof(code))
            assert libc.prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS
            assert libc.prctl(22, 2, program) == 0  # PR_SET_SECCOMP

        own, shared = np.ones({SIZE}, "u1"), np.frombuffer(mmap.mmap(-1, {SIZE}), "u1")
        for prepare in (lambda: None, forbid_userfaultfd):
            own_matches, shared_matches = rested(own), rested(shared)
            if os.fork() == 0:
                prepare()
                own[{MIDDLE}] += 1
                assert not own_matches()
                own_matches = rested(own)
                own[{MIDDLE}] += 1
                shared[{MIDDLE}] += 1
                os._exit(own_matches())
            assert os.wait()[1] == 0
            assert own_matches() and not shared_matches()
            own[{MIDDLE}] += 1
            assert not own_matches()
    """
    python(script)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_model_follows_an_edit_of_one_weight(tracks, mode, device, monkeypatch):
    monkeypatch.setattr("dnnlpy._interop.torch_backend.weights._CALLS_THAT_PAY", 0)  # always pack
    torch.compiler.reset()
    array = np.zeros((256, 256), np.float32)
    with mode():
        layer, x = torch.nn.Linear(256, 256, bias=False), torch.ones(1, 256)
        layer.weight = torch.nn.Parameter(torch.from_numpy(array), requires_grad=False)
        fast = torch.compile(layer, backend="dnnlpy", options={"device": device})
        edits = [
            lambda: layer.weight.data[101, 77].add_(1),
            lambda: layer.weight[102, 77].add_(1),
            lambda: array[103, 77:78].fill(1),
            lambda: layer.weight.numpy()[104, 77:78].fill(1),
            lambda: layer.load_state_dict({"weight": layer.weight.roll(1, 0)}),
        ]
        for edit in edits:
            before = [fast(x) for _ in range(CHECKS_TO_REST)][-1]
            edit()
            assert not torch.equal(before, layer(x))
            assert_close(fast(x), layer(x))


def test_the_differentiable_functions_keep_no_copy_of_their_weights(device):
    x, w = torch.ones(1, 4, 9, requires_grad=True), torch.full((4, 4, 3), 2.0, requires_grad=True)
    for step in range(3):
        w.data[1, 2, 0] += step
        results = dt.conv(x, w, device=device), torch.nn.functional.conv1d(x, w)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(y.sum(), (x, w)) for y in results))
