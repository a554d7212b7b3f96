"""Child processes build beside the caller, and nothing that befalls them is worse than a wait."""

import sys
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import dnnlpy as dn
from dnnlpy._runtime import builders, compiler, discovery, kernels, threads, work_function

SOURCES = [f"kernel void one(global int *p) {{ *p = {n}; }}" for n in range(4)]


@pytest.fixture
def cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNLPY_CACHE_DIR", str(tmp_path))
    return discovery.resolve("cpu")


@pytest.fixture
def pool(cpu, monkeypatch):
    """New builders for the device. The caller leaves the work to them."""
    made = compiler._builders.__wrapped__(cpu)
    monkeypatch.setattr(compiler, "_builders", lambda _: made)
    monkeypatch.setattr(builders, "MOST", 2)
    monkeypatch.setattr(builders, "_SECONDS_TO_HELP", 60)
    monkeypatch.setattr(threads, "_chosen", 1)
    yield made
    made.dismiss()


def build(device, sources):
    jobs = [compiler.Job(source, "kernel one", bytes) for source in sources]
    return {job.source: binary for job, binary in compiler.built(device, jobs)}


def code_of(binary):
    elf = work_function._Elf(work_function._Elf(binary).named(b".ocl.obj"))
    return [elf.content(section) for section in elf.sections if section.flags & 2]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_builders_give_the_callers_own_code_and_end_when_idle(cpu, pool, monkeypatch):
    own = build(cpu, SOURCES)
    monkeypatch.setattr(compiler, "_compile", None)
    monkeypatch.setattr(builders, "IDLE_SECONDS", 0.5)
    pool.hire(2)
    started = list(pool.processes)
    delivered = build(cpu, SOURCES)
    assert len(started) == 2
    assert [code_of(delivered[each]) for each in SOURCES] == [
        code_of(own[each]) for each in SOURCES
    ]
    wait_until(lambda: not pool.processes)
    assert all(process.returncode is not None for process in started)


def test_an_error_or_a_dead_builder_is_left_to_the_caller(cpu, pool, monkeypatch):
    pool.hire(1)
    with pytest.raises(dn.BuildError, match=r"(?s)kernel one did not compile.*'nothing'"):
        build(cpu, [SOURCES[1].replace("1", "nothing")])
    (process,) = pool.processes

    def sources():
        yield SOURCES[0]
        process.kill()
        yield from SOURCES[1:]

    monkeypatch.setattr(builders, "_SECONDS_TO_HELP", 0.01)
    jobs = (compiler.Job(source, "one", bytes) for source in sources())
    assert sorted(job.source for job, binary in compiler.built(cpu, jobs) if binary) == SOURCES


@pytest.mark.parametrize("fault", ["another driver", "no runtime", "no Python"])
def test_a_builder_that_cannot_serve_gets_no_work(cpu, pool, fault, monkeypatch):
    if fault == "another driver":
        pool._identity += b" and later"
    else:
        pool._command[-1 if fault == "no runtime" else 0] = "/nowhere"
    pool.hire(1)
    wait_until(lambda: not pool.processes)
    pool.hire(1)
    assert not pool.processes
    assert list(build(cpu, SOURCES[:1])) == SOURCES[:1]


def test_an_application_that_embeds_python_is_not_started_again(cpu, monkeypatch):
    monkeypatch.setattr(builders, "MOST", 2)
    monkeypatch.setattr(sys, "executable", "/bin/sleep")
    made = compiler._builders.__wrapped__(cpu)
    made.hire(1)
    assert not made.processes


@pytest.mark.parametrize("ending", ["sys.exit()", "os._exit(0)"])
def test_no_builder_outlives_its_parent(python, ending):
    script = f"""
        import os, sys
        from dnnlpy._runtime import compiler, discovery

        device = discovery.resolve("cpu")
        compiler.hire_builders(device, 1)
        print(*(process.pid for process in compiler._builders(device).processes), flush=True)
        {ending}
    """
    status = Path(f"/proc/{int(python(script).stdout)}/stat")

    def has_ended():
        try:
            return status.read_text().rpartition(")")[2].split()[0] == "Z"
        except OSError:
            return True

    wait_until(has_ended)


@pytest.mark.parametrize(
    ("cores", "builds", "expected"), [(1, 40, 0), (2, 5, 0), (2, 6, 1), (16, 9, 3), (4, 40, 3)]
)
def test_only_many_builds_on_several_cores_get_builders(cores, builds, expected, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", cores)
    with threads.exactly(1):  # as while a model with `threads=1` is planned
        assert kernels._builders_for(builds) == expected


def test_a_model_is_built_side_by_side_and_counted(cpu, pool, monkeypatch):
    def chain(x):
        return dn.max_pool(dn.avg_pool(x, 2), 2)

    monkeypatch.setattr(kernels, "_kernels", OrderedDict())
    monkeypatch.setattr(kernels, "_builders_for", lambda _: 1)
    monkeypatch.setattr(compiler, "_compile", None)
    x = np.random.default_rng(0).integers(-9, 9, (1, 8, 8, 8)).astype("float32")
    model, progress = dn.compile(chain, device="cpu"), []
    model.on_build = lambda *counts: progress.append(counts)
    np.testing.assert_array_equal(model(x), dn.compile(chain, device="reference")(x))
    total = len(kernels._kernels)
    assert total > 1 and progress == [(done + 1, total) for done in range(total)]
