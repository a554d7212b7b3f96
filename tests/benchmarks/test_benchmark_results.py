from dataclasses import replace

import pytest

from benchmarks import networks, report
from benchmarks.contestants import CONTESTANTS
from benchmarks.results import Results, Timing
from benchmarks.suites import SUITES, Comparison
from benchmarks.workloads import Product

BOTH = Comparison("both", (Product("a", 10, count=3), Product("b", 10)), "us", ("p", "q"))
RESULTS = Results(
    {
        "a": Timing({"us": [1, 9, 0.5], "p": [2, 2, 2], "q": [5, 5, 5], "bystander": [0.1]}),
        "b": Timing({"us": [4, 4, 4], "p": [8, 8, 8], "q": [3, 3, 3]}, "direct"),
    },
    "a machine",
    80.0,
)


def test_the_ratio_sums_each_workloads_fastest_peer_by_count():
    score = RESULTS.score(BOTH)
    assert (score.ours, score.peers, score.flops) == (3 * 1 + 4, 3 * 2 + 3, 4 * 2000)
    assert (score.ratio, score.lowest, score.complete) == (9 / 7, 3 / 4, True)


def test_a_mean_is_geometric():
    assert RESULTS.score(replace(BOTH, measure="mean")).ratio == pytest.approx((2 * 3 / 4) ** 0.5)


def test_a_missing_workload_or_peer_is_noted():
    assert not Results({"a": RESULTS.timings["a"]}).score(BOTH).complete
    assert not RESULTS.score(replace(BOTH, peers=("p", "absent"))).complete
    assert RESULTS.score(replace(BOTH, ours="absent")) is None


def test_results_survive_saving(tmp_path):
    RESULTS.save(tmp_path / "new" / "suite.json")
    assert Results.load(tmp_path / "new" / "suite.json") == RESULTS


def test_markdown_gives_ratio_and_share_of_peak():
    timing = Timing({"dnnlpy": [0.2], "torch": [1], "onednn": [1], "onnxruntime": [0.3]})
    timing.turns["openvino"] = [0.5]
    text = report.markdown({"vgg16": Results({"vgg16 features": timing}, "a machine", 100.0)})
    assert "pooling | 200.0 ms | 300.0 ms | 1.50 |  | 153% |" in text


def test_markdown_gives_errors_and_memory():
    narrow = Timing({"dnnlpy-bf16": [0.1], "openvino-bf16": [0.2]}, errors={"dnnlpy-bf16": 0.005})
    memory = {"dnnlpy-start": 400e6, "openvino-cached-start": 300e6}
    start = Timing({"dnnlpy-start": [2], "openvino-cached-start": [1]}, memory=memory)
    text = report.markdown(
        {"models-bf16": Results({"minilm": narrow}), "start": Results({"resnet50": start})}
    )
    assert "bfloat16 (in part) | 100.0 ms | 200.0 ms | 2.00 | 2.00 |" in text
    assert "| minilm | 100.0, error 0.50% | 200.0 | 2.00 |" in text
    assert "| 400 MB | 300 MB | 0.75 |" in text


def test_a_narrow_type_races_only_peers_in_that_type():
    for suite in SUITES.values():
        assert set(suite.contestants()) <= set(CONTESTANTS)
        for row in suite.comparisons:
            if (suffix := row.ours.rpartition("-")[2]) in ("f16", "bf16", "int8"):
                assert f"openvino-{suffix}" in row.peers
                assert all(peer.endswith(f"-{suffix}") for peer in row.peers)
                assert not any(peer.startswith("dnnlpy") for peer in row.peers)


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
    counts = [sum(work.count for work in row.workloads) for row in SUITES["layers"].comparisons]
    assert counts == [53, 36, 13]


@pytest.mark.parametrize("suite", SUITES)
def test_workload_names_are_unique_within_a_suite(suite):
    names = [work.name for work in SUITES[suite].workloads]
    assert len(set(names)) == len(names)
