"""The functions of the CUDA driver that hlotext calls, and their constants."""

from __future__ import annotations

import ctypes

from hlotext.backend.gpu.libraries.api import Library

NOT_READY = 600
DRIVER = Library(
    "the CUDA driver",
    "cuda.h",
    {
        "cuGetErrorString": "ip",
        "cuCtxGetCurrent": "p",
        "cuModuleLoadData": "pp",
        "cuModuleGetFunction": "ppp",
        "cuModuleUnload": "p",
        "cuFuncSetAttribute": "pii",
        "cuLaunchKernel": "piiiiiiippp",
        "cuLaunchCooperativeKernel": "piiiiiiipp",
        "cuMemcpyHtoDAsync_v2": "qpqp",
        "cuMemcpyDtoHAsync_v2": "pqqp",
        "cuMemcpyDtoDAsync_v2": "qqqp",
        "cuMemsetD8Async": "qcqp",
        "cuMemHostAlloc": "pqi",
        "cuMemHostGetDevicePointer_v2": "ppi",
        "cuMemFreeHost": "p",
        "cuStreamCreate": "pi",
        "cuStreamQuery": "p",
        "cuStreamDestroy_v2": "p",
        "cuStreamSynchronize": "p",
        "cuStreamWaitEvent": "ppi",
        "cuEventCreate": "pi",
        "cuEventDestroy_v2": "p",
        "cuEventRecord": "pp",
        "cuEventSynchronize": "p",
        "cuEventElapsedTime": "ppp",
        "cuStreamBeginCapture_v2": "pi",
        "cuStreamEndCapture": "pp",
        "cuGraphInstantiateWithFlags": "ppq",
        "cuGraphLaunch": "pp",
        "cuGraphDestroy": "p",
        "cuGraphExecDestroy": "p",
        "cuStreamGetCaptureInfo_v3": "ppppppp",
        "cuGraphConditionalHandleCreate": "pppii",
        "cuGraphAddNode_v2": "ppppqp",
        "cuStreamUpdateCaptureDependencies_v2": "pppqi",
        "cuStreamBeginCaptureToGraph": "ppppqi",
    },
    NOT_READY,
)
HOST_ALLOC_DEVICE_MAP = 2
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
STREAM_NON_BLOCKING = 1
EVENT_DISABLE_TIMING = 2
CAPTURE_MODE_RELAXED = 2
"""Other threads, and libraries that load their kernels late, may go on calling CUDA."""
SET_CAPTURE_DEPENDENCIES = 1
NODE_TYPE_CONDITIONAL = 13
COND_TYPE_IF, COND_TYPE_WHILE = 0, 1


class ConditionalNode(ctypes.Structure):
    """CUgraphNodeParams, with the member of its union that is for a conditional node."""

    _fields_ = (
        ("node_type", ctypes.c_int),
        ("reserved0", ctypes.c_int * 3),
        ("handle", ctypes.c_uint64),
        ("type", ctypes.c_int),
        ("size", ctypes.c_uint),
        ("phGraph_out", ctypes.POINTER(ctypes.c_void_p)),
        ("ctx", ctypes.c_void_p),
        ("reserved", ctypes.c_int64 * 26),
    )
