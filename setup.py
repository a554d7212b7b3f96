"""Builds the extension on platforms that have dpctl. Elsewhere the package runs its reference."""

import platform
import sys
from importlib import metadata
from pathlib import Path

from setuptools import Extension, find_packages, setup


def installed(distribution: str, ending: str) -> Path:
    """The folder that holds `ending`. Intel's wheels install outside site-packages."""
    file = next(f for f in metadata.files(distribution) or () if str(f).endswith("/" + ending))
    return Path(file.locate()).resolve().parents[ending.count("/")]


def extensions() -> list[Extension]:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return []
    import numpy
    from Cython.Build import cythonize

    dpctl = installed("dpctl", "libDPCTLSyclInterface.so")
    native = Extension(
        "dnnlpy._runtime.native",
        ["cython/native.pyx"],
        depends=sorted(map(str, Path("cython").glob("*.hpp"))),
        language="c++",
        include_dirs=["cython", str(dpctl / "include"), numpy.get_include()],
        library_dirs=[
            str(installed("intel-sycl-rt", "libsycl.so")),
            str(installed("intel-opencl-rt", "libOpenCL.so")),
        ],
        libraries=["sycl", "OpenCL"],  # both are loaded already when the extension is imported
        define_macros=[
            ("SYCL_DISABLE_FSYCL_SYCLHPP_WARNING", None),
            ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
        ],
        extra_compile_args=[
            *("-std=c++17", "-O2", "-g0"),
            *("-isystem", str(installed("intel-sycl-rt", "sycl/sycl.hpp"))),
        ],
    )
    modules: list[Extension] = cythonize([native], build_dir="build/cython")
    return modules


setup(
    packages=[*find_packages(include=["dnnlpy*"]), "dnnlpy.kernels"],
    package_dir={"dnnlpy.kernels": "kernels"},
    package_data={"dnnlpy": ["py.typed", "**/*.pyi"], "dnnlpy.kernels": ["*.cl", "*.table"]},
    include_package_data=False,
    ext_modules=extensions(),
)
