"""Runs a model on sample batches, and watches or interrupts it at its linear layers."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_ext import functional
from paddle_ext._runtime import amp, compat
from paddle_ext._runtime.arrays import Array, to_array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext._runtime.replacing import replacing_item
from paddle_ext.models.layers.kinds import Kind, features_of, is_transposed, kind_of
from paddle_ext.models.layers.walk import named_layers


def _holds_nan(value: Any) -> bool:
    if isinstance(value, Mapping | tuple | list):
        return any(map(_holds_nan, value.values() if isinstance(value, Mapping) else value))
    if not isinstance(value, paddle.Tensor | np.ndarray | float):
        return False
    array = to_array(value)
    return "float" in array.dtype.name and bool(np.isnan(array).any())


def _copied(batch: Any) -> Any:
    """A loader may fill the same tensors again for its next batch."""

    def copy(value: Any) -> Any:
        if isinstance(value, paddle.Tensor):
            return value.detach().clone() if value.size else value
        return value.copy() if isinstance(value, np.ndarray) else value

    return paddle.utils.map_structure(copy, dict(batch) if isinstance(batch, Mapping) else batch)


def listed_batches(calibration: Iterable[Any]) -> list[Any]:
    """The batches, read once. Inf may stand in one, as attention masks have it."""
    is_one = isinstance(calibration, paddle.Tensor | np.ndarray | Mapping | str | bytes)
    if is_one or not isinstance(calibration, Iterable):
        raise TypeError(
            f"calibration is a {type(calibration).__name__}; "
            "it must be a list of batches, a DataLoader or another iterable of them"
        )
    batches = [_copied(batch) for batch in calibration]
    if not batches:
        raise ValueError("calibration is empty; it must hold at least one batch")
    for index, batch in enumerate(batches):
        if _holds_nan(batch):
            raise ValueError(f"batch {index} of calibration holds NaN; it must not")
    return batches


def real_tokens(model: Layer, batch: Any) -> Array | None:
    """Booleans of shape [sequences, length], if the batch's `attention_mask` marks any padding."""
    if isinstance(batch, tuple | list):
        batch = dict(zip(inspect.signature(model.forward).parameters, batch, strict=False))
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if mask is None or (mask := to_array(mask).astype("float32")).ndim < 2:
        return None
    is_seen = mask > -1 if (mask < 0).any() else mask != 0  # The first kind is added to the scores.
    is_real = is_seen.reshape(len(mask), -1, mask.shape[-1]).any(1)
    return is_real if is_real.any() and not is_real.all() else None


def without_padding(x: Tensor, is_real: Array | None) -> Tensor:
    """The rows of x that are real tokens, if x has a row for each token."""
    if is_real is None or x.size != is_real.size * x.shape[-1]:
        return x
    is_real = is_real.T if tuple(x.shape[:2]) == is_real.T.shape != is_real.shape else is_real
    rows = x.astype("float32").reshape([-1, x.shape[-1]])
    return rows.index_select(to_tensor(np.flatnonzero(is_real), x.place))


def feed(model: Layer, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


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


def in_place_of_adapter(layer: Layer, weight: Callable[[], Tensor]) -> AbstractContextManager[None]:
    """An adapted layer multiplies by `weight()` alone for the while."""

    def product(x: Tensor, *_: Any, add_bias: bool = True) -> Tensor:
        bias = layer.bias if add_bias else None
        return functional.linear(x, *amp.cast(dtype_name(x), weight(), bias))

    return replacing_item(vars(layer), "adapted_product", product)


def computing_with(layer: Layer, weight: Tensor) -> Callable[[], AbstractContextManager[None]]:
    """Makes contexts in which a float or adapted layer multiplies by this float32 [K, N]."""
    if kind_of(layer) is not Kind.LINEAR:
        return lambda: in_place_of_adapter(layer, lambda: weight)
    stored = (weight.t().contiguous() if is_transposed(layer) else weight).astype(
        layer.weight.dtype
    )
    return lambda: replacing_item(compat.own_parameters(layer), "weight", stored)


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


def _auto_cast(mode: compat.Amp | None) -> contextlib.AbstractContextManager[None]:
    if mode is None:
        return contextlib.nullcontext()
    lists = set(mode.white_list), set(mode.black_list)
    return paddle.amp.auto_cast(True, *lists, mode.level, mode.dtype, mode.promotes)


class _Rewind(BaseException):
    """The model's own `except Exception` must not catch this."""


@contextlib.contextmanager
def rewindable(blocks: Iterable[Layer]) -> Iterator[None]:
    """Lets a `Forward` that waits inside one of these layers go back to that layer's start."""

    def repeated(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        while True:
            with contextlib.suppress(_Rewind):
                return inner(*args, **kwargs)
            Forward.pause("", None)

    with contextlib.ExitStack() as stack:
        for block in blocks:
            forward = functools.partial(repeated, block.forward)
            stack.enter_context(replacing_item(vars(block), "forward", forward))
        yield


class Forward:
    """One call of the model as a coroutine, which `pause` suspends in the middle.

    All of them share the caller's thread, and so its stream, thread pool and library handles.
    """

    def __init__(self, model: Layer, batch: Any) -> None:
        import greenlet

        def run() -> None:
            with _auto_cast(mode):
                feed(model, batch)

        mode, self._coroutine = compat.amp_settings(), greenlet.greenlet(run)
        self.at: str | None = None
        """The layer before which it waits, unless it has not started or has ended."""
        self.x: Tensor = None
        """That layer's input, unless it has been rewound."""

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

    def rewind(self) -> None:
        """Lets go of all but the inputs of the `rewindable` block that it waits in."""
        self.x = None
        with plain_modes():
            self._coroutine.throw(_Rewind)

    def close(self) -> None:
        with plain_modes():
            self._coroutine.throw()
        self.at = self.x = None
