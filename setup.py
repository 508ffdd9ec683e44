"""Builds the C kernel. Without a compiler the install goes on, and torch does the arithmetic."""

import sysconfig

from setuptools import Extension, setup

FOLDER = "avgtasks/engine/kernel"
# One build serves every later Python, but a free-threaded one has no stable ABI.
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")
kernel = Extension(
    "avgtasks.engine.kernel._native",
    sources=[f"{FOLDER}/_native.c"],
    depends=[f"{FOLDER}/arithmetic.h", f"{FOLDER}/halves.h"],
    # A fused multiply-add would round differently from torch. No trap is ever looked at.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-fast-math", "-fno-trapping-math"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if HAS_STABLE_ABI else [],
    py_limited_api=HAS_STABLE_ABI,
    optional=True,
)
wheel = {"py_limited_api": "cp311"} if HAS_STABLE_ABI else {}
setup(ext_modules=[kernel], options={"bdist_wheel": wheel})
