"""Makes CUDA 13 and cuDNN 9 look like the older releases that Jittor supports.

The *home* is a folder of links into the toolkit and NVIDIA's wheels, in which a few headers and
`nvcc` are replaced by shims. Neither Jittor nor the toolkit is changed.
"""

from __future__ import annotations

import hashlib
import shlex
import tempfile
from pathlib import Path

from .machine import cache_home
from .toolkit import Toolkit

_RUNTIME = """
// Jittor's copy of NVIDIA's sample helpers names two removed fields, in functions it never calls.
#define computeMode major * 0
#define clockRate warpSize
// Without a driver the count is not written, and Jittor would take its initial -1 for a device.
inline cudaError_t jt_stream_count_devices(int* count) {
    *count = 0;
    return cudaGetDeviceCount(count);
}
#define cudaGetDeviceCount jt_stream_count_devices
"""

_CUB = """
#include_next <cub/cub.cuh>
#include <cuda/functional>
#include <cuda/ptx>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>
// Removed from CUB, and used by Jittor's depthwise convolution, softmax and where.
namespace cub {
typedef ::cuda::maximum<> Max;
inline __device__ unsigned LaneId() { return ::cuda::ptx::get_sreg_laneid(); }
template <class Value> using CountingInputIterator = ::thrust::counting_iterator<Value>;
template <class Value, class Change, class Source>
using TransformInputIterator = ::thrust::transform_iterator<Change, Source, Value, Value>;
}
"""

# Jittor's fused ops include all of NPP, only for these limits.
_NPP = """
#include <stdint.h>
#define NPP_MIN_32S INT32_MIN
#define NPP_MAX_32S INT32_MAX
#define NPP_MIN_64S INT64_MIN
#define NPP_MAX_64S INT64_MAX
#define NPP_MIN_32U 0
#define NPP_MAX_32U UINT32_MAX
#define NPP_MIN_64U 0
#define NPP_MAX_64U UINT64_MAX
"""

# cuDNN 9 removed these calls. With stubs, Jittor's cuDNN module builds, and its RNNs raise.
_RNN_CALLS = (
    "cudnnGetRNNLinLayerBiasParams",
    "cudnnGetRNNLinLayerMatrixParams",
    "cudnnGetRNNParamsSize",
    "cudnnGetRNNTrainingReserveSize",
    "cudnnGetRNNWorkspaceSize",
    "cudnnSetRNNDescriptor_v6",
)

# CUB needs C++17. Jittor builds machine code up to sm_90 alone; with PTX, newer GPUs run it too.
_NVCC = """#!/bin/sh
for argument; do
    shift
    case $argument in
        -std=c++14) set -- "$@" -std=c++17 ;;
        -arch=compute_*) set -- "$@" "$argument" "-code=${argument#-arch=}" ;;
        *) set -- "$@" "$argument" ;;
    esac
done
"""


def is_ours(nvcc: str) -> bool:
    """Return whether this nvcc is the shim in a home that `build` made."""
    return Path(nvcc).is_relative_to(cache_home())


def _links(toolkit: Toolkit) -> dict[str, Path]:
    links: dict[str, Path] = {}
    for home in toolkit.homes:
        for header in sorted(home.glob("include/*")):
            links.setdefault(f"include/{header.name}", header)
        for library in sorted(home.glob("lib*/lib*.so*")):
            links.setdefault(f"lib64/{library.name}", library)
            links.setdefault(f"lib64/{library.name.partition('.so')[0]}.so", library)
    for part in ("ops", "cnn"):  # Jittor loads cuDNN 8's libraries by name
        if merged := links.get(f"lib64/libcudnn_{part}.so"):
            links |= {f"lib64/libcudnn_{part}_{use}.so": merged for use in ("infer", "train")}
    links.pop("include/cub", None)  # or our cub.cuh would be written into the toolkit
    return links


def _files(toolkit: Toolkit, links: dict[str, Path]) -> dict[str, str]:
    headers = {"include/npp.h": _NPP, "include/cub/cub.cuh": _CUB}
    stubs = "".join(f"\n#define {call}(...) CUDNN_STATUS_NOT_SUPPORTED" for call in _RNN_CALLS)
    for name, more in (("include/cuda_runtime.h", _RUNTIME), ("include/cudnn.h", f"{stubs}\n")):
        if name in links:
            headers[name] = f"\n#include <{links[name]}>{more}"
    nvcc = f'{_NVCC}exec {shlex.quote(str(toolkit.nvcc))} "$@"\n'
    return {name: f"#pragma once{text}" for name, text in headers.items()} | {"bin/nvcc": nvcc}


def build(toolkit: Toolkit) -> Path:
    """Create or find a toolkit's home. It is named by content, which Jittor's cache cannot see."""
    links = _links(toolkit)
    files = _files(toolkit, links)
    digest = hashlib.sha256(repr((links, files)).encode()).hexdigest()[:12]
    # No hyphen: Jittor takes "-dc" anywhere in a command for nvcc's option.
    home = cache_home() / f"cuda{toolkit.release}_{digest}"
    if home.exists():
        return home
    home.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
        draft = Path(scratch, "home")
        for name in (*links, *files):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
        for name in links.keys() - files.keys():
            (draft / name).symlink_to(links[name])
        for name, text in files.items():
            (draft / name).write_text(text)
        (draft / "bin/nvcc").chmod(0o755)
        try:
            draft.rename(home)
        except OSError:
            if not home.exists():  # otherwise another process was quicker
                raise
    return home
