"""The report that `make cpu` and `make gpu` print."""

import subprocess
import sys

from benchmarks.hardware import ROOT, Report


def test_the_report_names_the_device_and_holds_checks_and_timings(device, tmp_path):
    file = tmp_path / "report.txt"
    options = [f"--device={device}", "--types=f32", "--layers=1", "--kinds=^matmul$"]
    command = [sys.executable, "-m", "benchmarks.hardware", *options, f"--output={file}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    text = file.read_text("utf-8")
    assert done.returncode == 0 and done.stdout.startswith(text)
    for part in (
        "pci_id=",
        "driver",
        "1 of 1 agree",
        "1 passed, 0 failed",
        "GFLOP/s",
        "All passed",
    ):
        assert part in text


def test_a_crash_becomes_a_line_that_names_no_path():
    report = Report()
    script = "import os; print(os.getcwd(), flush=True); os.kill(os.getpid(), 9)"
    report.run("Driver", ["-c", script])
    assert report.failures == ["Driver"]
    assert report.lines[1:] == [".", "FAILED with status -9"]
