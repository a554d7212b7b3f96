import re

from examples import filter_bank


def test_every_tile_answers_most_to_its_own_direction(device, monkeypatch, capsys):
    monkeypatch.setenv("DNNLPY_DEVICE", device)
    filter_bank.main()
    pairs = re.findall(r"stripes at +([\d.]+) .* filter at +([\d.]+)", capsys.readouterr().out)
    assert sorted(float(drawn) for drawn, _ in pairs) == [22.5 * i for i in range(8)]
    assert all(drawn == found for drawn, found in pairs)
