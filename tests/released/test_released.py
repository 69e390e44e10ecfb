"""What release 0.1.0 wrote from source.hlo must open whole. Never write these files anew.

hloopt_cpu.hlo and hloopt_gpu.hlo are from `hloopt`, dump_to.hlo is from `--dump-to`, saved.hlo is
from `:fuse` and `:save`, and output.npz is from `--output`.
"""

from pathlib import Path

import numpy as np
import pytest
from support import command, compile_for, require_device, wide

import hlotext

HERE = Path(__file__).parent
FILES = pytest.mark.parametrize("name", ["hloopt_cpu", "hloopt_gpu", "dump_to", "saved"])


@FILES
def test_text_prints_back_as_it_was(name):
    text = (HERE / f"{name}.hlo").read_text()
    assert "fusion(" in text
    assert str(hlotext.parse(text)) == text[text.index("HloModule") :]


@FILES
@pytest.mark.parametrize("device", ["interpreter", "cpu", "gpu-sim"])
def test_text_gives_the_stored_results(name, device):
    require_device(device)
    inputs, stored = (hlotext.load_arrays(HERE / f"{x}.npz") for x in ("inputs", "output"))
    results = compile_for(hlotext.load(HERE / f"{name}.hlo"), device)(*inputs.values())
    assert [x.dtype for x in results] == [x.dtype for x in stored.values()]
    for got, wanted in zip(results, stored.values(), strict=True):
        np.testing.assert_allclose(wide(got), wide(wanted), rtol=1e-5, atol=1e-6)


def test_decisions_are_read_as_data():
    configs = [i.config for i in hlotext.load(HERE / "hloopt_cpu.hlo").entry.instructions]
    assert (64,) in [config.rows for config in configs]
    assert 100 in [config.trip_count for config in configs]


def test_stored_results_can_be_expected():
    assert "out2.bfloat16" in np.load(HERE / "output.npz")
    command("hlorun", "source.hlo", "--input=inputs.npz", "--expect=output.npz", cwd=HERE)
