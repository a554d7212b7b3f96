import csv
import os
import re
import subprocess
import sys

import pytest

import dnnlpy as dn
from dnnlpy._cli import common
from dnnlpy.ir._pipeline import STAGES

CONV = "ic3oc5ih6kh3ph1"
EVERY_KIND = f"""
--conv --dir=FWD_B,BWD_D,BWD_WB {CONV}
--deconv {CONV}sh2
--pool --alg=max,avg_np --dir=FWD_D,BWD_D ic3ih6kh3ph1
--brgemm --bs=2 --batch-kind=addr,offs --beta=1 3x4:4x5
"""


def test_devices(cli):
    status, out, _ = cli("devices")
    assert status == 0
    assert dn.devices()
    for device in dn.devices():
        assert all(fact in out for fact in (device.name.strip(), device.arch.name, device.path))


def test_with_no_device_nothing_is_checked_and_the_remedy_is_named(cli, monkeypatch):
    monkeypatch.setattr(dn, "devices", list)
    monkeypatch.setattr(common, "resolve", lambda device: None)
    monkeypatch.delenv("DNNLPY_DEVICE", raising=False)
    assert "intel-opencl-rt" in cli("devices")[1]
    status, out, err = cli(f"check --conv {CONV}")
    assert (status, out) == (2, "")
    assert "intel-opencl-rt" in err


def test_check_on_the_device(cli, device):
    status, out, _ = cli(f"check --device={device} {EVERY_KIND} --dt=f8_e5m2 3x4:4x5")
    assert status == 0
    assert out.endswith("skipped (2): type f8_e5m2\n10 passed, 0 failed, 2 skipped\n")


@pytest.mark.parametrize("command", ["check", "bench", "tune"])
def test_a_run_in_which_everything_is_skipped_does_not_succeed(cli, command):
    status, _, err = cli(f"{command} --conv --dt=f8_e5m2 {CONV}")
    assert status == 2
    assert "every problem was skipped" in err


def test_the_engine_chooses_the_device(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("DNNLPY_DEVICE", "reference")
    status, out, _ = cli(f"check --engine=cpu --conv {CONV}")
    assert status == 0
    assert ":cpu:" in out
    (tmp_path / "batch").write_text(f"--conv --engine=gpu {CONV}")
    has_gpu = any(device.arch is not dn.Arch.cpu for device in dn.devices())
    assert cli(f"check --batch={tmp_path / 'batch'}")[0] == (0 if has_gpu else 2)


def test_permuted_tags_on_the_device(cli, device):
    problems = (
        f"--conv --stag=bacd --wtag=hwio --dtag=abdc --attr-scales=src:common {CONV} "
        "--brgemm --stag=ba --wtag=ba --dtag=ba --bs=2 3x4:4x5"
    )
    assert cli(f"check --device={device} {problems}")[1].endswith("2 passed, 0 failed, 0 skipped\n")


@pytest.mark.parametrize("command", ["check", "bench --max-ms-per-prb=1", "tune --budget=1"])
def test_the_test_data_still_gets_winograd(cli, command, monkeypatch, tmp_path):
    """Halves have the narrowest weights, so they come closest to a counting kernel."""
    monkeypatch.setenv("DNNLPY_VERBOSE", "1")
    monkeypatch.setenv("DNNLPY_TUNING_TABLE", str(tmp_path / "user.table"))
    status, _, err = cli(f"{command} --device=cpu --conv --alg=auto --dt=f16 mb1ic64ih32oc64kh3ph1")
    assert status == 0
    assert re.search("ran .*winograd", err)


def test_sample(cli):
    out = cli(f"check --conv --mb=1,2,3,4,5 --sample 3 {CONV} --device=reference")[1]
    assert out.endswith("\n3 passed, 0 failed, 0 skipped\n")


def test_a_failure_prints_the_command_that_repeats_it(cli, monkeypatch, device):
    real = dn.conv

    def faulty(*arguments, device, out, **keywords):
        real(*arguments, device="reference", out=out, **keywords)
        if device != "reference" and out.shape[0] == 3:
            out[2, 4, 5, 5] += 1

    monkeypatch.setattr(dn, "conv", faulty)
    status, out, _ = cli(f"check --device={device} --conv --mb=1,3 '{CONV}n[b]$(x);'")
    _, failed, *details, summary = out.splitlines()
    assert (status, summary) == (1, "1 passed, 1 failed, 0 skipped")
    assert "[2, 4, 5, 5] is " in details[1]
    assert failed.endswith('n"[b]$(x);"\'')
    status, again, _ = cli(failed.removeprefix("FAILED: dnnlpy "))
    assert (status, again.splitlines()[1:-1]) == (1, [failed, *details])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "required"),
        ("devices --conv", "unrecognized"),
        ("check --conv", "no problem"),
        (f"check {CONV}", "a driver"),
        (f"check --conv {CONV} --batch=absent", "cannot read batch file absent"),
        (f"check --conv --sample=0 {CONV}", "positive integer"),
        (f"check --conv --device=abacus {CONV}", "abacus"),
        (f"check --lrn {CONV}", "unknown driver '--lrn'"),
        (f"bench --conv {CONV} --eltwise 4x4", "unknown driver '--eltwise'"),
        (f"check --device=reference --engine=cpu --conv {CONV}", "contradict"),
        (f"bench --device=cpu --engine=gpu --conv {CONV}", "contradict"),
        (f"tune --conv --engine=gpu:99 {CONV}", "no SYCL device matches 'gpu:99'"),
        (f"emit --arch=z80 --conv {CONV}", "xe_hpg"),
        (f"emit --arch=cpu --stage=hoist --conv {CONV}", "'hoist_send_masks', 'hoist_exprs'"),
        (f"emit --arch=cpu --conv --mb=1,2 {CONV}", "one problem"),
        (f"emit --arch=cpu --conv --stag=aBx8b {CONV}", "aBx8b"),
    ],
)
def test_bad_input_runs_nothing(cli, command, cause):
    status, out, err = cli(command)
    assert (status, out) == (2, "")
    assert cause in err


def test_bench_csv_on_the_device(cli, device):
    problems = f"--conv '{CONV}n=1+1' {EVERY_KIND}"
    status, out, _ = cli(f"bench --csv --device={device} --max-ms-per-prb=1 {problems}")
    rows = list(csv.DictReader(out.splitlines()))
    assert (status, len(rows)) == (0, 11)
    first = rows[0]
    assert first["name"] == "'=1+1"
    assert first["path"] not in ("", "reference")
    flops = 2 * 2 * 5 * 3 * 36 * 9
    assert float(first["gflops"]) * float(first["time_ms"]) == pytest.approx(flops / 1e6, rel=0.1)
    assert 0 <= float(first["peak_percent"]) < 100
    assert all(row["gb_per_s"] and not row["gflops"] for row in rows if "pool" in row["problem"])


def test_bench_total_counts_repeats(cli):
    out = cli(f"bench --device=reference --max-ms-per-prb=1 --conv '{CONV}n[/red]*100'")[1]
    _, _, layer, total = (line.split() for line in out.splitlines())
    assert layer[1].endswith('n"[/red]*100"')
    assert float(total[1]) == pytest.approx(100 * float(layer[3]), rel=0.01)


@pytest.mark.parametrize("problem", [f"--conv {CONV}", "--pool ic3ih6kh3", "--brgemm 3x4:4x5"])
def test_emit_builds_nothing(cli, problem):
    builds = dn.cache_info().builds
    status, out, _ = cli(f"emit --arch=cpu {problem}")
    assert status == 0
    assert "kernel void" in out
    assert dn.cache_info().builds == builds


def test_emit_shows_the_ir_after_each_pass(cli):
    texts = {}
    for stage in STAGES:
        status, texts[stage], _ = cli(f"emit --arch=cpu --stage={stage} --conv ic16oc16ih6kh3ph1")
        assert status == 0
        assert "kernel void" not in texts[stage]
    assert texts["generated"] != texts["simplify"]
    assert texts["hoist_exprs"] != texts["merge_common_exprs"]
    has_hoisted = [stage for stage in STAGES if "let hoisted" in texts[stage]]
    assert has_hoisted == ["hoist_exprs", "merge_common_exprs"]


def test_cache_is_filled_shown_and_cleared(tmp_path, device):
    def module(*words):
        environment = {**os.environ, "DNNLPY_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-m", "dnnlpy", *words]
        return subprocess.check_output(command, env=environment, text=True)

    module("check", f"--device={device}", "--pool", "ic3ih6kh3")
    shown = module("cache")
    assert str(tmp_path) in shown
    assert "kernels: 0 entries" not in shown
    assert "kernels: 0 entries" in module("cache", "--clear")
