"""The entry point that FastDeploy calls as it starts. It does nothing unless the user asks."""

from __future__ import annotations

import functools
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from paddle_ext import ops
from paddle_ext.builtin_kernels import enable

SWITCH = "PADDLE_EXT_FASTDEPLOY"
_OPS = "fastdeploy.model_executor.ops.gpu"
_OURS: dict[str, Callable[..., Any]] = {
    prefix + function.__name__: function
    for function in (ops.moe_expert_ffn_wint2, ops.winx_unzip)
    for prefix in ("", "static_op_")
}
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")

# Warnings, because that is the level that Python prints when nothing has set up logging.
_log = logging.getLogger("paddle_ext.fastdeploy").warning


def _routed(name: str, ours: Callable[..., Any], theirs: Callable[..., Any]) -> Any:
    """Another release of FastDeploy may pass other arguments. Such a call stays with its own op."""
    signature = inspect.signature(ours)

    @functools.cache
    def is_known(count: int, keywords: tuple[str, ...]) -> bool:
        try:
            signature.bind(*range(count), **dict.fromkeys(keywords))
        except TypeError as error:
            _log(f"paddle_ext: a call of {name} stays with FastDeploy ({error})")
            return False
        return True

    def routed(*args: Any, **kwargs: Any) -> Any:
        return (ours if is_known(len(args), tuple(kwargs)) else theirs)(*args, **kwargs)

    vars(routed)["replaced"] = theirs
    return routed


def _replace_ops() -> None:
    try:
        home = importlib.import_module(_OPS)
    except ImportError as error:
        _log(f"paddle_ext: no op is replaced, as {_OPS} cannot be imported ({error})")
        return
    modules = {n: m for n, m in list(sys.modules.items()) if m and n.startswith("fastdeploy.")}
    for name, ours in _OURS.items():
        theirs = getattr(home, name, None)
        if not callable(theirs) or hasattr(theirs, "replaced"):
            if theirs is None and name == ours.__name__:
                _log(f"paddle_ext: {_OPS} has no {name}, so it is left alone")
            continue
        routed = _routed(name, ours, theirs)
        for module_name, module in modules.items():  # Some took the op by name as they loaded.
            if vars(module).get(name) is theirs:
                setattr(module, name, routed)
                _log(f"paddle_ext: replaced {module_name}.{name}")


@functools.cache
def _take_over() -> None:
    report = enable()  # First, so that nothing is replaced if the library cannot be built.
    _log(f"paddle_ext: Paddle's own ops now run our kernels:\n{report}")
    if os.environ.setdefault("FD_USE_MACHETE", "0") == "1":  # FastDeploy's default is 1.
        _log("paddle_ext: FD_USE_MACHETE is 1, and the layers that Machete takes stay with it")
    _replace_ops()


def register() -> None:
    """With the switch on, FastDeploy's 2-bit ops and weight-only layers run our kernels."""
    value = os.environ.get(SWITCH, "").strip().lower()
    if value not in (*_ON, *_OFF):
        raise ValueError(f"{SWITCH} is {os.environ[SWITCH]!r}; it must be 1 or 0")
    if value in _ON:
        _take_over()
