"""The stages, one by one."""

import pytest
from support import ROOT

import hlotext
from hlotext.compiler import compilation_of, generate, target_of
from hlotext.runtime.executable import Options

ATTENTION = ROOT / "examples/attention.hlo"


@pytest.mark.parametrize(("device", "language"), [("cpu", "asm"), ("gpu", "cuda")])
def test_each_kernel_has_its_own_texts(device, language):
    made = compilation_of(hlotext.load(ATTENTION), device, Options())
    texts = made.kernel_texts()
    assert texts.keys() == made.kernels.keys() != set()
    for instruction, own in texts.items():
        assert own.keys() == {"kernel", "schedule", language}
        names = {kernel.name for kernel in made.schedules if kernel.name in own[language]}
        assert names == {made.kernels[instruction].name}


def test_a_fused_module_can_be_emitted_without_the_passes():
    first = compilation_of(hlotext.load(ATTENTION), "cpu", Options())
    fused = hlotext.parse(first.text("hlo"))
    again = generate(fused, first.generator, target_of("cpu"), Options(), runs_passes=False)
    assert again.text("llvm") == first.text("llvm")


def test_optimize_refuses_an_unknown_device():
    with pytest.raises(hlotext.HloError, match="there is no device 'tpu'"):
        hlotext.optimize(hlotext.load(ATTENTION), device="tpu")
