"""Builds the C kernel. Without a compiler the install goes on, and torch does the arithmetic."""

from setuptools import Extension, setup

FOLDER = "avgtasks/engine/kernel"
kernel = Extension(
    "avgtasks.engine.kernel._native",
    sources=[f"{FOLDER}/_native.c"],
    depends=[f"{FOLDER}/arithmetic.h", f"{FOLDER}/halves.h"],
    # A fused multiply-add would round differently from torch. No trap is ever looked at.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-fast-math", "-fno-trapping-math"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
