"""Takes a model's linear layers through calibration, and changes none of them.

Each batch runs twice, in lock step: through the float model, and through the layers that are
quantized so far. All these forwards wait before one layer, that layer is quantized from their
inputs, and they go on to the next. So one layer's statistics exist at a time, each layer makes up
for the errors before it, and nothing needs to be known of the model's structure.

With many tokens, the waiting forwards would hold too much. Each then adds to the statistics as it
arrives, keeps only the input of the block that it is in, and later runs that block again.

That cannot serve a layer that a forward calls twice, or a model that keeps state in the middle of
its forward. Such layers get their statistics from ordinary passes over the float model.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer, LayerList, Sequential

from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.models.layers.kinds import features_of
from paddle_ext.models.layers.walk import join, layer_at, named_layers
from paddle_ext.models.quantization import forwards
from paddle_ext.models.quantization.forwards import Forward
from paddle_ext.models.quantization.hessians import Statistics

PASS_BYTES = 2 << 30
"""The Hessians of one ordinary pass take no more than this, unless a single one does."""

HELD_VALUES = 1 << 28
"""Forwards are rewound if all batches together give some layer an input of more values."""
_MOST_REPLAYS = 16  # A block runs once for each of its layers, and one of experts has too many.

Solve = Callable[[str, Statistics, str | None], Tensor]
"""Quantizes the layer of that name, with a note for the report. Returns its float32 [K, N]."""


class _OutOfStep(Exception):
    """The model cannot run several forwards in turn."""


def _last_row(x: Tensor) -> Array:
    return x.reshape([-1, x.shape[-1]])[-1].astype("float64").numpy() if x.size else np.zeros(1)


class _Survey:
    """What one ordinary forward does."""

    def __init__(self, model: Layer, layers: Mapping[str, Layer], batch: Any) -> None:
        self.calls: Counter[str] = Counter()
        self._inputs: dict[str, tuple[list[int], Array]] = {}

        def see(name: str, x: Tensor) -> None:
            self.calls[name] += 1
            self._inputs.setdefault(name, (x.shape, _last_row(x)))

        with forwards.watching(layers, see):
            forwards.feed(model, batch)
        # A layer that this batch misses, such as an expert, follows those defined before it.
        turns, latest = {name: turn for turn, name in enumerate(self.calls)}, -1
        self.order: dict[str, tuple[int, int]] = {}
        for index, name in enumerate(layers, 1):
            latest = max(latest, turns.get(name, -1))
            self.order[name] = (turns[name], 0) if name in turns else (latest, index)

    @property
    def largest_input(self) -> int:
        return max((math.prod(shape) for shape, _ in self._inputs.values()), default=0)

    def check(self, name: str, x: Tensor) -> None:
        shape, row = self._inputs.get(name, (None, 0))
        if x.shape != shape or np.abs(_last_row(x) - row).max() > 0.02 * np.abs(row).max():
            raise _OutOfStep("the model gives other results when its forwards take turns")


def _blocks_of(model: Layer, names: Collection[str]) -> dict[str, str]:
    """For each layer that has one, its block: the item of the outermost list that holds it."""
    lists = (m for m in named_layers(model) if isinstance(m[1], LayerList | Sequential))
    items = {join(name, key) for name, layer in lists for key, _ in layer.named_children()}
    found = {}
    for name in names:
        parents = (name[:at] for at, letter in enumerate(name) if letter == ".")
        if block := next((parent for parent in parents if parent in items), None):
            found[name] = block
    return found


class _Calibration:
    def __init__(
        self, model: Layer, layers: Mapping[str, Layer], batches: list[Any], solve: Solve
    ) -> None:
        self.model, self.layers, self.batches, self.solve = model, layers, batches, solve
        self.survey = _Survey(model, layers, batches[0])
        self.real_tokens = [forwards.real_tokens(model, batch) for batch in batches]
        self.revisited = {name for name, calls in self.survey.calls.items() if calls > 1}
        self.waiting = set(layers) - self.revisited
        self._shared: tuple[list[Any], Statistics] = [], Statistics()
        is_large = self.survey.largest_input * len(batches) > HELD_VALUES
        blocks = _blocks_of(model, self.waiting if is_large else ())
        sizes = Counter(blocks.values())
        self.blocks = {name: b for name, b in blocks.items() if sizes[b] <= _MOST_REPLAYS}
        self._of_rewound: dict[str, Statistics] = defaultdict(Statistics)
        self._solved: dict[str, Callable[[], contextlib.AbstractContextManager[None]]] = {}
        """The quantized weights that a forward may yet meet."""
        self._replayed: set[str] = set()
        """The solved layers that the running forward meets again, because it was rewound."""

    def _add(self, statistics: Statistics, name: str, index: int, *inputs: Tensor) -> None:
        """`inputs` are what batch `index` gives the layer, and perhaps what it does in float."""
        with forwards.plain_modes():
            is_real = self.real_tokens[index]
            statistics.add(*(forwards.without_padding(x, is_real) for x in inputs if x is not None))
            sums = [each for each in (statistics.hessian, statistics.drift) if each is not None]
            if not all(bool(paddle.isfinite(each.diagonal()).all()) for each in sums):
                raise ValueError(
                    f"batch {index} of calibration gives {name or 'the model'} an input with "
                    "NaN or Inf, or too large to square; it must be finite"
                )

    def _see(self, name: str, x: Tensor) -> None:
        if name in self.waiting:
            Forward.pause(name, x)
        elif name in self._replayed:
            self._replayed.remove(name)
        else:
            self.revisited.add(name)

    def _resume(self, forward: Forward) -> None:
        self._replayed = set(self._solved) if forward.x is None else set()
        try:
            forward.resume()
        except Exception as error:  # If the batch is at fault, an ordinary pass raises it again.
            cause = f"the model raises {type(error).__name__} when its forwards take turns"
            raise _OutOfStep(cause) from error

    def _advance(self, pairs: list[tuple[Forward, Forward]], name: str | None) -> None:
        """Takes the forwards that wait before this layer to their next."""
        for index, (in_float, quantized) in enumerate(pairs):
            if in_float.at == name:
                self._resume(in_float)
                if index == 0 and in_float.at is not None:
                    self.survey.check(in_float.at, in_float.x)
            if quantized.at == name:
                with contextlib.ExitStack() as stack:
                    for computing in self._solved.values():
                        stack.enter_context(computing())
                    self._resume(quantized)
            at, is_here = in_float.at, in_float.x is not None and quantized.x is not None
            if at is not None and at in self.blocks and at == quantized.at and is_here:
                self._add(self._of_rewound[at], at, index, quantized.x, in_float.x)
                in_float.rewind()
                quantized.rewind()

    def _statistics(self, name: str, pairs: list[tuple[Forward, Forward]]) -> Statistics:
        """Layers that read the very same tensors, as q, k and v do, share one."""
        inputs = [[each.x if each.at == name else None for each in pair] for pair in pairs]
        tensors = [x for pair in inputs for x in pair if x is not None]
        if (
            name in self._of_rewound
            or len(tensors) != len(self._shared[0])
            or not all(
                reference() is x and version == x.inplace_version
                for (reference, version), x in zip(self._shared[0], tensors, strict=True)
            )
        ):
            keys = [] if name in self._of_rewound else tensors
            statistics = self._of_rewound.pop(name, Statistics())
            self._shared = [(weakref.ref(x), x.inplace_version) for x in keys], statistics
            for index, (in_float, x) in enumerate(inputs):
                if x is not None or in_float is not None:
                    self._add(self._shared[1], name, index, x, in_float)
        return self._shared[1]

    def _step(self, name: str, pairs: list[tuple[Forward, Forward]]) -> None:
        with forwards.plain_modes():
            weight = self.solve(name, self._statistics(name, pairs), None)
            block = self.blocks.get(name)
            self._solved = {
                n: w for n, w in self._solved.items() if self.blocks.get(n, "") == block
            }
            self._solved[name] = forwards.computing_with(self.layers[name], weight)
        self.waiting.remove(name)
        del weight
        if block:
            self._shared = [], Statistics()
        if self.waiting:
            self._advance(pairs, name)

    def in_lock_step(self) -> None:
        pairs = [(Forward(self.model, b), Forward(self.model, b)) for b in self.batches]
        runs = [forward for pair in pairs for forward in pair]
        with forwards.watching(self.layers, self._see), contextlib.ExitStack() as stack:
            blocks: list[Any] = [layer_at(self.model, b) for b in set(self.blocks.values())]
            stack.enter_context(forwards.rewindable(blocks))
            for forward in runs:
                stack.callback(forward.close)
            self._advance(pairs if self.waiting else [], None)
            while self.waiting and (names := {f.at for f in runs if f.at is not None}):
                self._step(min(names, key=self.survey.order.__getitem__), pairs)

    def _within_budget(self, names: set[str]) -> Iterator[list[str]]:
        part: list[str] = []
        for name in sorted(names, key=self.survey.order.__getitem__):
            size = sum(4 * features_of(self.layers[each])[0] ** 2 for each in [*part, name])
            if part and size > PASS_BYTES:
                yield part
                part = []
            part.append(name)
        yield from [part] if part else []

    def in_one_pass(self, names: list[str], reason: str) -> None:
        statistics, index = {name: Statistics() for name in names}, 0

        def see(name: str, x: Tensor) -> None:
            self._add(statistics[name], name, index, x)

        with forwards.watching({name: self.layers[name] for name in names}, see):
            for index in range(len(self.batches)):
                forwards.feed(self.model, self.batches[index])
        with forwards.plain_modes():
            for name in names:
                self.solve(name, statistics.pop(name), f"calibrated on float inputs, as {reason}")

    def run(self) -> None:
        try:
            self.in_lock_step()
            reason = "a forward comes back to it or reaches it late"
        except _OutOfStep as error:
            self.revisited, self.waiting, reason = set(self.layers), set(), str(error)
        self._shared, self._solved = ([], Statistics()), {}
        self._of_rewound.clear()
        for names in self._within_budget(self.revisited):
            self.in_one_pass(names, reason)
        with forwards.plain_modes():
            for name in self.waiting:
                self.solve(name, Statistics(), None)


def calibrate(
    model: Layer,
    layers: Mapping[str, Layer],
    batches: list[Any],
    solve: Solve,
    see_blocks: Callable[[dict[str, str]], None],
) -> None:
    """Calls `solve` for each of the layers. Where it does so twice, the later call counts.

    Before that, `see_blocks` gets the block of each layer that the forwards will run repeatedly.
    """
    with forwards.for_inference(model):
        calibration = _Calibration(model, layers, batches, solve)
        see_blocks(calibration.blocks)
        calibration.run()
