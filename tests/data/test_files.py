"""Files of arrays."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support import assert_same

import hlotext


def write(path, dtype, dims, data, header_bytes=0):
    entry = {"dtype": dtype, "shape": dims, "data_offsets": [0, len(data)]}
    header = json.dumps({"x": entry}).encode().ljust(header_bytes)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


def test_a_header_whose_length_spells_a_zip(tmp_path):
    path = write(tmp_path / "x", "I16", [2], b"\x01\x00\xff\xff", header_bytes=19_280)
    assert path.read_bytes().startswith(b"PK")
    assert hlotext.load_arrays(path)["x"].tolist() == [1, -1]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("BF16", ml_dtypes.bfloat16),
        ("F8_E4M3", ml_dtypes.float8_e4m3fn),
        ("F8_E4M3FNUZ", ml_dtypes.float8_e4m3fnuz),
        ("F8_E5M2", ml_dtypes.float8_e5m2),
        ("F8_E5M2FNUZ", ml_dtypes.float8_e5m2fnuz),
        ("F8_E8M0", ml_dtypes.float8_e8m0fnu),
    ],
)
def test_narrow_floats(name, dtype, tmp_path):
    path = write(tmp_path / "x", name, [2], np.array([0.5, 4], dtype).tobytes())
    x = hlotext.load_arrays(path)["x"]
    assert x.dtype == dtype and x.tolist() == [0.5, 4]


def test_f4_has_two_elements_in_a_byte(tmp_path):
    assert hlotext.load_arrays(write(tmp_path / "x", "F4", [2], b"\xa1"))["x"].tolist() == [0.5, -1]


def test_what_the_library_writes(tmp_path):
    arrays = {"a": np.array(True), "b": np.zeros((0, 3)), "c": np.eye(2, dtype=np.complex64) * 1j}
    safetensors.numpy.save_file(arrays, tmp_path / "x", metadata={"format": "pt"})
    found = hlotext.load_arrays(tmp_path / "x")
    assert [(key, x.dtype) for key, x in found.items()] == [(k, x.dtype) for k, x in arrays.items()]
    assert_same(tuple(found.values()), tuple(arrays.values()))


def test_a_cut_off_file(tmp_path):
    path = write(tmp_path / "x", "F32", [2], bytes(8))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(hlotext.HloError, match="damaged or cut off"):
        hlotext.load_arrays(path)
