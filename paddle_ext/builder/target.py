"""What a library is built for. Finding this out needs no compiler."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import paddle

from paddle_ext.errors import SetupError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the sources inside the package, and a checkout beside it.
SOURCES = next(p for p in (_PACKAGE / "custom_ops", _PACKAGE.parent / "custom_ops") if p.is_dir())
OLDEST_ARCH = 80


@dataclass(frozen=True)
class Target:
    """A library serves every process whose Target is equal."""

    paddle: str
    paddle_cuda: str | None
    python: str
    cpu: str
    archs: tuple[int, ...]
    """Empty for a library without CUDA kernels."""
    sources: str

    @classmethod
    def here(cls) -> Target:
        if sys.platform != "linux":
            raise SetupError(f"paddle_ext needs Linux, and this is {sys.platform}")
        cuda = paddle.is_compiled_with_cuda()
        return cls(
            paddle=f"{paddle.__version__}+{paddle.version.commit[:8]}",
            paddle_cuda=paddle.version.cuda() if cuda else None,
            python=sys.implementation.cache_tag,
            cpu=_cpu(),
            archs=(requested_archs() or _local_archs()) if cuda else (),
            sources=_digest_sources(),
        )

    def runs_on(self, arch: int) -> bool:
        """A binary runs on its own architecture and on later ones of the same major version."""
        return any(built // 10 == arch // 10 and built <= arch for built in self.archs)


def requested_archs() -> tuple[int, ...]:
    """The architectures listed in the environment, as in `80,90`, `8.0;9.0a` or `[80, 90]`."""
    for name in ("PADDLE_EXT_ARCHS", "FD_BUILDING_ARCS"):
        setting = os.environ.get(name, "")
        words = re.findall(r"[^\s,;\[\]\"']+", setting)
        found = [re.fullmatch(r"(?:sm_)?(\d{2,3})a?", word.replace(".", "")) for word in words]
        archs = {int(match[1]) if match else 0 for match in found}
        if archs and min(archs) < OLDEST_ARCH:
            raise SetupError(
                f"{name} is {setting!r}; it must list architectures from 80 up, such as 80,90"
            )
        if archs:
            return tuple(sorted(archs))
    return ()


def _local_archs() -> tuple[int, ...]:
    cuda = paddle.device.cuda
    capabilities = [cuda.get_device_capability(index) for index in range(cuda.device_count())]
    archs = {10 * major + minor for major, minor in capabilities}
    return tuple(sorted(arch for arch in archs if arch >= OLDEST_ARCH))


def _cpu() -> str:
    features = set(Path("/proc/cpuinfo").read_text().split())
    return platform.machine() + ("+avx2" if {"avx2", "fma"} <= features else "")


def _digest_sources() -> str:
    """Covers the builder too, whose flags shape the library."""
    digest = hashlib.sha256()
    sources = [p for p in SOURCES.rglob("*") if p.suffix in {".h", ".cc", ".cu", ".cuh"}]
    for path in sorted(sources) + sorted(Path(__file__).parent.glob("*.py")):
        digest.update(f"{path.parent.name}/{path.name}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]
