"""Builds the CPU kernels. They need a C++17 compiler, and neither torch nor OpenMP."""

import runpy
import sys
from glob import glob

from setuptools import Extension, find_packages, setup

STAMP = runpy.run_path("lbd_kernels/_runtime/stamp.py")["of_sources"]()

if sys.platform == "win32":
    FLAGS = ["/std:c++17", "/O2"]
else:
    FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden"]
    # Without these GCC will not vectorise a loop that selects between floats, or takes a root.
    # Unlike -ffast-math they change no result, and NaN still propagates.
    FLAGS += ["-fno-trapping-math", "-fno-math-errno"]

setup(
    packages=[
        *find_packages("python_api"),
        *find_packages(include=["lbd_kernels", "lbd_kernels.*"]),
        # The CUDA kernels are built from these at their first use.
        *("lbd_kernels._csrc.common", "lbd_kernels._csrc.cuda"),
    ],
    ext_modules=[
        Extension(
            "_lbd_cpu",  # Inside lbd_kernels, a checkout's folder of that name would hide it.
            sources=["csrc/binding.cpp", *sorted(glob("csrc/cpu/*.cpp"))],
            depends=sorted(glob("csrc/*/*.h") + glob("csrc/*/*.inl")),
            define_macros=[("Py_LIMITED_API", "0x030A0000"), ("LBD_SOURCES", STAMP)],
            py_limited_api=True,
            extra_compile_args=FLAGS,
            language="c++",
            optional=True,  # With no compiler the install succeeds, and the reference runs.
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
