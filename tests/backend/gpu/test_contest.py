"""The choice between a generated kernel and a library's route, with a clock that the test sets."""

import numpy as np
import pytest
from gpu_cases import GPU_CASES, ROUNDED_CASES
from support import entry, needs, whole_numbers

import hlotext
from hlotext.backend.gpu import SimulatorBackend
from hlotext.backend.gpu.runtime.executable import GpuExecutable
from hlotext.backend.gpu.runtime.simulator import SimulatedDevice
from hlotext.target import gpu_target

pytestmark = needs("g++")
CONTENDERS = ["convolution in TF32", "attention in one pass", "loop of products"]


@pytest.fixture
def card(monkeypatch, request):
    device = SimulatedDevice(gpu_target())
    device.name, device.holds_contests = request.node.name, True
    monkeypatch.setattr(SimulatorBackend, "device", lambda *_: device)
    return device


def library_calls_of_a_run(card, name):
    module = entry((GPU_CASES | ROUNDED_CASES)[name])
    run, args = hlotext.compile(module, "gpu-sim"), whole_numbers(module)
    card.model.counts.clear()
    for pair in zip(run.run(args), hlotext.compile(module, "interpreter").run(args), strict=True):
        np.testing.assert_allclose(*pair, 1e-4, 1e-4)
    return card.model.counts["library calls"]


@pytest.mark.parametrize("times", [(1, 2), (2, 1)])
@pytest.mark.parametrize("name", CONTENDERS)
def test_the_faster_route_wins_and_is_remembered(monkeypatch, card, name, times):
    clock = iter(times)
    monkeypatch.setattr(GpuExecutable, "device_seconds", lambda *_: next(clock))
    for _ in range(2):
        assert bool(library_calls_of_a_run(card, name)) == (times[1] < times[0])


def test_a_disagreement_is_a_warning_and_the_library_wins(monkeypatch, card):
    compile_ = card.compile
    monkeypatch.setattr(
        card, "compile", lambda text, x: compile_(text.replace("% 4 * 2", "% 2 * 2"), x)
    )
    with pytest.warns(RuntimeWarning, match="the kernel for c disagrees"):
        assert library_calls_of_a_run(card, CONTENDERS[0])


def test_the_clock_of_the_device_runs(card):
    run = hlotext.compile(module := entry("x = f32[9999] parameter(0) y = negate(x)"), "gpu-sim")
    assert run.device_seconds([run.place(whole_numbers(module))], 2) > 0
