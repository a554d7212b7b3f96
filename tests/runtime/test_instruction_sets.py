"""Finding VNNI, bfloat16 pairs and AMX. Code for them is only compiled here, and never run."""

import signal

import pytest

import dnnlpy as dn
from dnnlpy._runtime import discovery, isa, machine, trial

FLAGS = " avx512_vnni avx512_bf16"
PROBES = f"""
    import warnings
    from dnnlpy._runtime import discovery, isa, machine
    warnings.simplefilter("error")
    flags = machine.cpu_features() + {FLAGS!r}
    machine.cpu_features = lambda: flags
    device = discovery.resolve("cpu")
    for isa._CHECKED_CLANGS in ([isa._clang_version(device)], []):
        isa._has_vnni.cache_clear(), isa._has_bf16.cache_clear()
        print(isa._has_vnni(device, 32), isa._has_vnni(device, 64), isa._has_bf16(device, 64))
"""


@pytest.mark.parametrize(("arch", "has"), [("sapphirerapids", "True"), ("core-avx2", "False")])
def test_the_probes_and_the_trials_both_follow_the_compilers_target(python, arch, has):
    assert python(PROBES, CL_CONFIG_CPU_TARGET_ARCH=arch).stdout.split() == [has] * 6


def test_the_compilers_version_is_read():
    assert isa._clang_version(discovery.resolve("cpu")) >= min(isa._CHECKED_CLANGS)


def test_a_bfloat16_probe_that_does_not_link_means_that_the_target_lacks_it(monkeypatch):
    def fail(*_):
        raise dn.BuildError("Symbols not found: [ __truncsfbf2 ]")

    monkeypatch.setattr(machine, "cpu_features", lambda: FLAGS)
    monkeypatch.setattr(isa, "_clang_version", lambda _: 22)
    monkeypatch.setattr(isa, "_binary", fail)
    assert not isa._has_bf16.__wrapped__(discovery.resolve("cpu"), 64)


@pytest.fixture
def cpu(monkeypatch, tmp_path):
    """The CPU device, with no verdict kept yet."""
    monkeypatch.setenv("DNNLPY_CACHE_DIR", str(tmp_path))
    return discovery.resolve("cpu")


def test_a_new_compiler_that_refuses_the_instructions_is_not_passed_over_in_silence(
    cpu, monkeypatch
):
    flags = machine.cpu_features() + FLAGS
    monkeypatch.delenv("CL_CONFIG_CPU_TARGET_ARCH", raising=False)
    monkeypatch.setattr(machine, "cpu_features", lambda: flags)
    monkeypatch.setattr(isa, "_clang_version", lambda _: 99)
    monkeypatch.setattr(isa, "_CHILD", ("-c", "import os; os.abort()"))
    monkeypatch.setattr(isa, "_passes_trial", isa._passes_trial.__wrapped__)
    for probe, name in ((isa._has_vnni, "VNNI"), (isa._has_bf16, "bfloat16")):
        with pytest.warns(RuntimeWarning, match=f"without this CPU's {name} .* with signal 6"):
            assert not probe.__wrapped__(cpu, 64)


def killed_by(number):
    return f"import os, time; os.kill(os.getpid(), {number}); time.sleep(9)"


@pytest.mark.parametrize(
    ("code", "reason", "is_kept"),
    [
        (killed_by(signal.SIGKILL), "stopped by signal 9", False),
        (killed_by(signal.SIGTERM), "stopped by signal 15", False),
        (killed_by(signal.SIGALRM), "stopped by signal 14", False),
        ("raise KeyboardInterrupt", "stopped by signal 2", False),
        ("raise MemoryError", "out of memory", False),
        ("import os; os.write(2, b'std::bad_alloc'); os.abort()", "out of memory", False),
        (killed_by(signal.SIGILL), "crashed with signal 4", True),
        (killed_by(signal.SIGSEGV), "crashed with signal 11", True),
        ("raise SystemExit('conv differs')", "failed: conv differs", True),
    ],
)
def test_only_a_trials_own_failure_is_remembered(cpu, code, reason, is_kept):
    first = trial.fault(cpu, "AMX", ("-c", code), {})
    assert reason in first
    assert trial.fault(cpu, "AMX", ("-c", "print('passed')"), {}) == (first if is_kept else "")
