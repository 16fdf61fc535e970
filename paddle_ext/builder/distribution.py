"""Packages a build as a distribution of its own, `paddle-ext-ops`, for `setup_ops.py`.

The distribution holds one folder, named and laid out as in the cache. So `ensure_built` uses it
under the same conditions as a cached build, and passes over it otherwise.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.install import install

from paddle_ext.builder.cache import INSTALLED_PACKAGE, ensure_built


class _Distribution(setuptools.Distribution):
    def has_ext_modules(self) -> bool:
        """Tags the wheel for this Python and platform."""
        return True

    def parse_config_files(self, *_: Any, **__: Any) -> None:
        """The checkout's pyproject.toml describes paddle_ext, and not this distribution."""


class _Install(install):
    def initialize_options(self) -> None:
        """Copies the files into place. Older releases of setuptools would make an egg."""
        super().initialize_options()
        self.old_and_unmanageable = True


def run_setuptools(arguments: Sequence[str], version: str) -> None:
    """Builds the ops if need be, and runs a setuptools command such as `install` on them."""
    build = ensure_built()
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, INSTALLED_PACKAGE)
        shutil.copytree(build.folder, package / build.folder.name)
        (package / "__init__.py").write_text('"""Native libraries for paddle_ext."""\n')
        setuptools.setup(
            name="paddle-ext-ops",
            version=version,
            description=f"The native libraries of paddle-ext, built as {build.folder.name}",
            packages=[INSTALLED_PACKAGE],
            package_dir={"": scratch},
            package_data={INSTALLED_PACKAGE: [f"{build.folder.name}/*"]},
            distclass=_Distribution,
            cmdclass={"install": _Install},
            options={
                "build": {"build_base": f"{scratch}/build"},
                "egg_info": {"egg_base": scratch},
            },
            script_args=list(arguments),
        )
