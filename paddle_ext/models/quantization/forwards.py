"""Runs a model on sample batches, and watches or interrupts it at its linear layers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import to_array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.models.layers.kinds import features_of
from paddle_ext.models.layers.walk import named_layers


def _holds_nan(value: Any) -> bool:
    if isinstance(value, Mapping | tuple | list):
        return any(map(_holds_nan, value.values() if isinstance(value, Mapping) else value))
    if not isinstance(value, paddle.Tensor | np.ndarray | float):
        return False
    array = to_array(value)
    return "float" in array.dtype.name and bool(np.isnan(array).any())


def listed_batches(calibration: Iterable[Any]) -> list[Any]:
    """The batches, read once. Inf may stand in one, as attention masks have it."""
    is_one = isinstance(calibration, paddle.Tensor | np.ndarray | Mapping | str | bytes)
    if is_one or not isinstance(calibration, Iterable):
        raise TypeError(
            f"quantize: calibration is a {type(calibration).__name__}; "
            "it must be a list of batches, a DataLoader or another iterable of them"
        )
    batches = list(iter(calibration))  # `list` would ask a DataLoader for a length it may lack.
    if not batches:
        raise ValueError("quantize: calibration is empty; it must hold at least one batch")
    for index, batch in enumerate(batches):
        if _holds_nan(batch):
            raise ValueError(f"quantize: batch {index} of calibration holds NaN; it must not")
    return batches


def feed(model: Layer, batch: Any) -> None:
    if isinstance(batch, Mapping):
        model(**batch)
    elif isinstance(batch, tuple | list):
        model(*batch)
    else:
        model(batch)


@contextlib.contextmanager
def for_inference(model: Layer) -> Iterator[None]:
    """Eager, without gradients, dropout or updates to running statistics."""
    modes = [(layer, layer.training) for _, layer in named_layers(model)]
    try:
        for layer, _ in modes:
            layer.training = False
        with paddle.no_grad(), compat.without_to_static():
            yield
    finally:
        for layer, training in modes:
            layer.training = training


@contextlib.contextmanager
def replacing_item(items: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    old = {key: items[key]} if key in items else {}
    items[key] = value
    try:
        yield
    finally:
        items.update(old) if old else items.pop(key)


@contextlib.contextmanager
def watching(layers: Mapping[str, Layer], see: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Calls `see(name, x)` before each product. A hook would miss keywords and `layer.forward`."""

    def watched(name: str, layer: Layer) -> Callable[..., Any]:
        inner, k = layer.forward, features_of(layer)[0]

        def forward(*args: Any, **kwargs: Any) -> Any:
            x = next(iter([*args, *kwargs.values()]), None)
            if isinstance(x, paddle.Tensor) and list(x.shape[-1:]) == [k]:
                see(name, x)
            return inner(*args, **kwargs)

        return forward

    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(replacing_item(vars(layer), "forward", watched(name, layer)))
        yield


@contextlib.contextmanager
def plain_modes() -> Iterator[None]:
    """No AMP and no gradients. Leaving restores both, even if another forward has changed them."""
    with paddle.amp.auto_cast(False), paddle.no_grad():
        yield


def _auto_cast(amp: compat.Amp | None) -> contextlib.AbstractContextManager[None]:
    if amp is None:
        return contextlib.nullcontext()
    lists = set(amp.white_list), set(amp.black_list)
    return paddle.amp.auto_cast(True, *lists, amp.level, amp.dtype, amp.promotes)


class Forward:
    """One call of the model as a coroutine, which `pause` suspends in the middle.

    All of them share the caller's thread, and so its stream, thread pool and library handles.
    """

    def __init__(self, model: Layer, batch: Any) -> None:
        import greenlet

        def run() -> None:
            with _auto_cast(amp):
                feed(model, batch)

        amp, self._coroutine = compat.amp_settings(), greenlet.greenlet(run)
        self.at: str | None = None
        """The layer before which it waits, unless it has not started or has ended."""
        self.x: Tensor = None

    @staticmethod
    def pause(name: str, x: Tensor) -> None:
        import greenlet

        caller: Any = greenlet.getcurrent().parent
        with plain_modes():
            caller.switch((name, x))

    def resume(self) -> None:
        self.at = self.x = None
        with plain_modes():
            self.at, self.x = self._coroutine.switch() or (None, None)

    def close(self) -> None:
        with plain_modes():
            self._coroutine.throw()
        self.at = self.x = None
