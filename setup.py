"""Packaging hooks. tools/build.py does the compiling; the metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        # Built in place and then copied, so that the source folder, which hides the installed
        # package from a Python started there, works too.
        if status := subprocess.call([sys.executable, "tools/build.py"]):
            sys.exit(status)
        self.mkpath(os.path.dirname(self.get_ext_fullpath(ext.name)))
        for name in (ext.name, f"{ext.name}_hip"):  # the second exists if ROCm was found
            built, output = Path(self.get_ext_filename(name)), Path(self.get_ext_fullpath(name))
            output.unlink(missing_ok=True)
            if built.exists():
                shutil.copy(built, output)


class WheelForAnyPython(bdist_wheel):
    """The library uses no Python symbol, so only the platform matters."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("torch_fp4._libtorch_fp4", sources=[])],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
