from dataclasses import replace

import pytest

from benchmarks import networks, report
from benchmarks.results import Results, Timing
from benchmarks.suites import SUITES, Target
from benchmarks.workloads import Product

TARGET = Target("both", 1.5, (Product("a", 10, count=3), Product("b", 10)), "us", ("p", "q"))
RESULTS = Results(
    {
        "a": Timing({"us": [1, 9, 0.5], "p": [2, 2, 2], "q": [5, 5, 5], "bystander": [0.1]}),
        "b": Timing({"us": [4, 4, 4], "p": [8, 8, 8], "q": [3, 3, 3]}, "direct"),
    },
    "a machine",
    80.0,
)


def test_the_ratio_sums_each_workloads_fastest_peer_by_count():
    score = RESULTS.score(TARGET)
    assert (score.ours, score.peers, score.flops) == (3 * 1 + 4, 3 * 2 + 3, 4 * 2000)
    assert (score.ratio, score.verdict) == (9 / 7, "missed")
    assert RESULTS.score(replace(TARGET, goal=1.25)).verdict == "met"


def test_a_target_for_each_workload_reports_the_worst():
    assert RESULTS.score(replace(TARGET, each=True)).ratio == 3 / 4


def test_a_missing_workload_or_peer_never_meets_a_target():
    easy = replace(TARGET, goal=0.1)
    assert Results({"a": RESULTS.timings["a"]}).score(easy).verdict == "partial"
    assert RESULTS.score(replace(easy, peers=("p", "absent"))).verdict == "partial"
    assert RESULTS.score(replace(easy, ours="absent")) is None


def test_results_survive_saving(tmp_path):
    RESULTS.save(tmp_path / "new" / "suite.json")
    assert Results.load(tmp_path / "new" / "suite.json") == RESULTS


def test_markdown_gives_ratio_target_and_share_of_peak():
    timing = Timing({"dnnlpy": [0.2], "torch": [1], "onednn": [1], "onnxruntime": [0.3]})
    timing.turns["openvino"] = [0.5]
    text = report.markdown({"vgg16": Results({"vgg16 features": timing}, "a machine", 100.0)})
    assert "| 200.0 | 300.0 | 1.50 | 2.00 | missed | 153% |" in text


@pytest.mark.parametrize(
    ("network", "convolutions", "giga_multiply_adds"),
    [
        (networks.resnet50(1), 53, 4.09),
        (networks.vgg16_features(), 13, 15.35),
        (networks.mobilenet_v1(), 27, 0.57),
    ],
)
def test_networks_have_their_known_size(network, convolutions, giga_multiply_adds):
    assert sum(layer.op == "conv" for layer in network.layers) == convolutions
    assert network.flops / 2e9 == pytest.approx(giga_multiply_adds, abs=0.005)


def test_resnet_subsets_count_every_layer():
    counts = [sum(work.count for work in target.workloads) for target in SUITES["layers"].targets]
    assert counts == [53, 36, 13]


@pytest.mark.parametrize("suite", SUITES)
def test_workload_names_are_unique_within_a_suite(suite):
    names = [work.name for work in SUITES[suite].workloads]
    assert len(set(names)) == len(names)
