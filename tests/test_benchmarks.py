import dataclasses

import pytest

import tapegraph as tg
from benchmarks import harness, small


def test_chain_agrees_with_its_peer(torch, device):
    times = harness.measure(small.WORKLOADS[0], device, repeats=1)
    assert list(times) == ["tapegraph", "PyTorch"] and min(times.values()) > 0


@pytest.mark.parametrize("other", [[1.01], [float("nan")], [float("inf")], [1.0, 1.0]])
def test_contenders_that_disagree_are_not_timed(other):
    contenders = {"tapegraph": lambda _: lambda: [tg.ones(1)], "peer": lambda _: lambda: [tg.tensor(other)]}
    with pytest.raises(AssertionError, match="different results"):
        harness.measure(dataclasses.replace(small.WORKLOADS[0], contenders=contenders), "cpu", 1)
