"""Every private Paddle name that we use, and every test of what this Paddle can do.

The rest of the package uses only Paddle's public interface and this module. When a new release of
Paddle breaks something, the fix belongs here. Test for a feature, and not for a version.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import paddle
from paddle.amp.auto_cast import amp_state
from paddle.base import core, framework
from paddle.base.dygraph.base import _convert_into_variable, in_to_static_mode
from paddle.base.layer_helper import LayerHelper
from paddle.jit.dy2static import program_translator
from paddle.nn import Layer
from paddle.nn.quant import quantized_linear

Tensor = Any
"""A `paddle.Tensor`, or what stands for one in a static graph."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


# Devices and flags


def has_gpu() -> bool:
    return paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0


@functools.cache
def builtins_work_on_gpu() -> bool:
    """False where Paddle 2.6 from PyPI, which has no code past sm_89, meets a newer GPU."""
    if not has_gpu():
        return False
    from_pypi = paddle.__version__.startswith("2.") and paddle.version.cuda().startswith("11")
    return not from_pypi or paddle.device.cuda.get_device_capability(0)[0] < 9


def flag_reader(name: str) -> Callable[[], bool]:
    """Reads a flag from Paddle where Paddle has it, and otherwise from the environment."""
    flags = core.globals()
    if name in flags:
        return lambda: flags[name]
    # A miss in os.environ itself raises inside, which would be a fifth of a small call's time.
    environment, key = vars(os.environ)["_data"], os.fsencode(name)
    return lambda: key in environment and environment[key].lower() in (b"1", b"true", b"yes", b"on")


def _tf32_switch() -> Callable[[], bool]:
    """Releases after 3.4.0 have a flag in place of the function."""
    if not paddle.is_compiled_with_cuda():
        return lambda: False
    return getattr(core, "get_cublas_switch", None) or flag_reader("FLAGS_cublas_allow_tf32")


cublas_allows_tf32 = _tf32_switch()


_ask_for_arch: Callable[[], int] = getattr(quantized_linear, "_get_arch_info", lambda: 80)


def default_quant_arch() -> int:
    """What `arch=None` means in `paddle.nn.quant`, by Paddle's own rule."""
    return _ask_for_arch()


def use_portable_quant_arch(on: bool) -> None:
    """Makes `arch=None` mean 80 on the CPU and from sm_80 on, or gives it back its own meaning.

    Those all share one layout, and 80 is the one name for it that every release accepts in both
    directions.
    """

    def portable() -> int:
        return min(_ask_for_arch(), 80) if has_gpu() else 80

    quantized_linear._get_arch_info = portable if on else _ask_for_arch


# Custom ops

_HAS_PIR_CUSTOM_OPS = hasattr(getattr(core.pir, "ops", None), "_run_custom_op")
TENSOR_TYPES = (paddle.Tensor, paddle.static.Variable)
TENSOR_TYPES += (paddle.pir.Value,) if _HAS_PIR_CUSTOM_OPS else ()
run_custom_op = (paddle._C_ops if _HAS_PIR_CUSTOM_OPS else core.eager)._run_custom_op
_thread = framework.global_var


def eager_grad_mode() -> bool | None:
    """Whether eager mode records gradients; or None in a static graph.

    Paddle's two public questions together cost a tenth of a small op's time.
    """
    tracer = _thread._dygraph_tracer_
    return tracer._has_grad if tracer else None


def builds_pir() -> bool:
    return _HAS_PIR_CUSTOM_OPS and paddle.framework.in_pir_mode()


def append_legacy_op(
    name: str,
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor | None],
    attrs: Mapping[str, Any],
) -> list[Tensor]:
    """Adds an op to a static graph of the kind before PIR. An output that is None is created."""
    helper = LayerHelper(name)
    made = {
        key: helper.create_variable_for_type_inference("float32") if given is None else given
        for key, given in outputs.items()
    }
    helper.append_op(type=name, inputs=dict(inputs), outputs=made, attrs=dict(attrs))
    return list(made.values())


# to_static


def traceable(function: _Function) -> _Function:
    """Tells `to_static` to call the function as it is, because it works in every mode."""
    marker = getattr(getattr(paddle.jit, "marker", None), "unified", paddle.jit.not_to_static)
    return marker(function)


def into_traced_graph(tensor: Tensor) -> Tensor | None:
    """What stands for an eager tensor in the graph that `to_static` is building; else None."""
    return _convert_into_variable(tensor) if in_to_static_mode() else None


@contextlib.contextmanager
def without_to_static() -> Iterator[None]:
    """Functions that `to_static` has wrapped run eagerly."""
    was_on = program_translator.ProgramTranslator().enable_to_static
    paddle.jit.enable_to_static(False)
    try:
        yield
    finally:
        paddle.jit.enable_to_static(was_on)


def _is_static_function(value: object) -> bool:
    return issubclass(type(value), program_translator.StaticFunction)


def overrides_forward(layer: Layer) -> bool:
    """Whether the instance has a `forward` of its own.

    `to_static` leaves one on the layers that it has traced. That does not count, as long as it is
    the class's `forward`, or Paddle's translation of it.
    """
    if (own := vars(layer).get("forward")) is None:
        return False
    function, of_class = own, type(layer).forward
    for wrapped in ("dygraph_function", "__func__", "fn"):
        function = getattr(function, wrapped, function)
    if function is of_class:
        return False
    if not getattr(function, program_translator.ALREADY_D2S, False):
        return True
    ours, theirs = function.__code__, program_translator.convert_to_static(of_class).__code__
    return (ours.co_code, ours.co_names) != (theirs.co_code, theirs.co_names)


def set_class(layer: Layer, cls: type) -> None:
    """Changes a layer's class, and with it any `forward` that `to_static` has left on the layer."""
    traced: Any = None if overrides_forward(layer) else vars(layer).pop("forward", None)
    layer.__class__ = cls
    layer._original_funcs.pop("forward", None)
    if _is_static_function(traced):
        static_function: Any = type(traced)
        layer.forward = static_function(layer.forward, traced._input_spec, **traced._kwargs)


def forget_traced_programs(tensors: Iterable[Tensor]) -> None:
    """Makes `to_static` trace again wherever it has cached a program that reads these tensors.

    Such a program may belong to a function or to a parent that the model knows nothing of, so we
    look through all objects. SOT's cache is one for the process, and is emptied whole.
    """
    ids = set(map(id, tensors))
    for function in filter(_is_static_function, gc.get_objects()):
        read = [program.parameters for program in function._program_cache.concrete_programs()]
        if not ids.isdisjoint(map(id, paddle.utils.flatten(read))):
            function._program_cache = program_translator.ProgramCache()
    if sot := sys.modules.get("paddle.jit.sot.opcode_translator.executor.executor_cache"):
        sot.OpcodeExecutorCache().clear()


# Automatic mixed precision

in_auto_cast = amp_state
"""Falsy outside every `auto_cast` block. Asking for the settings costs twenty times as much."""


class Amp(NamedTuple):
    level: str
    dtype: str
    promotes: bool
    white_list: set[str]
    black_list: set[str]


def amp_settings() -> Amp | None:
    """None when AMP is off."""
    if not in_auto_cast():
        return None
    in_core = hasattr(core, "_get_amp_op_list")
    state = core._get_amp_attrs() if in_core else framework._dygraph_tracer()
    if state is None or state._amp_level == core.AmpLevel.O0:
        return None
    lists = (core if in_core else state)._get_amp_op_list()
    return Amp(state._amp_level.name, state._amp_dtype, state._use_promote, *lists)


def exempt_from_decorate(layer: Layer, exempt: bool = True) -> None:
    """Keeps `amp.decorate` from casting the layer's tensors. Paddle 2.6 has the second spelling."""
    layer._cast_to_low_precision = layer._cast_to_low_precison = not exempt


# Parameters

Parameter = framework.EagerParamBase
_TRAINING_OPTIONS = ("optimize_attr", "regularizer", "need_clip", "trainable")


def as_parameter(tensor: Tensor, options: Mapping[str, Any] | None = None) -> Tensor:
    """A new parameter on the tensor's memory. `options` are what `training_options` returns."""
    return Parameter.from_tensor(tensor, **(options or {}))


def training_options(parameter: Tensor) -> dict[str, Any]:
    return {name: getattr(parameter, name) for name in _TRAINING_OPTIONS}


def has_values(tensor: Tensor) -> bool:
    """False for a parameter that was made under `paddle.LazyGuard` and is not yet initialized."""
    return getattr(tensor, "_init_func", None) is None or tensor._is_initialized()


def give_values(parameter: Tensor, values: Tensor) -> None:
    """Initializes a parameter that was made under `paddle.LazyGuard`."""
    values._share_underline_tensor_to(parameter)
    parameter._init_func = None


def as_subclass(tensor: Tensor, cls: type) -> Tensor:
    """The tensor as an instance of a subclass of `paddle.Tensor`. A gradient passes through it."""
    instance = cls()
    tensor._share_underline_tensor_to(instance)
    instance.stop_gradient = True
    return instance if tensor.stop_gradient else paddle.assign(tensor, instance)


def place_of(tensor: Tensor) -> Any:
    """Where a tensor is; or, without values, where it will be."""
    known = isinstance(tensor, paddle.Tensor) and has_values(tensor)
    return tensor.place if known else framework._current_expected_place()


def creating_on(place: Any) -> contextlib.AbstractContextManager[None]:
    """Makes new tensors on `place`, whatever the current device is."""
    return framework._dygraph_place_guard(place)


def eager_mode() -> contextlib.AbstractContextManager[None]:
    """Runs ops eagerly, even in a program that has called `paddle.enable_static`."""
    return contextlib.nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


# Layers

_CONTENTS = ("_parameters", "_buffers", "_non_persistable_buffer_names_set", "_sub_layers")


def own_parameters(layer: Layer) -> dict[str, Tensor]:
    """The layer's own dict, so a change to it changes the layer. A value may be None."""
    return layer._parameters


def own_buffers(layer: Layer) -> dict[str, Tensor]:
    return layer._buffers


def own_sublayers(layer: Layer) -> dict[str, Layer | None]:
    return vars(layer).get("_sub_layers", {})


def forward_hooks(layer: Layer) -> Sequence[dict[int, Any]]:
    """The pre-hooks and the post-hooks."""
    return layer._forward_pre_hooks, layer._forward_post_hooks


def pre_hooks_take_keywords() -> bool:
    return "with_kwargs" in inspect.signature(Layer.register_forward_pre_hook).parameters


def shallow_copy(layer: Layer) -> Layer:
    """A layer of the same class, on the same tensors and sublayers, and without the hooks."""
    twin: Layer = object.__new__(type(layer))
    Layer.__init__(twin)
    fresh = {name: value for name, value in vars(twin).items() if "hook" in name}
    contents = {name: copy.copy(vars(layer)[name]) for name in _CONTENTS}
    vars(twin).update(vars(layer) | fresh | contents, _original_funcs={})
    vars(twin).pop("forward", None)
    return twin


def take_contents(layer: Layer, source: Layer) -> None:
    """Gives `layer` the parameters, buffers and sublayers of `source`, in place of its own."""
    vars(layer).update({name: copy.copy(vars(source)[name]) for name in _CONTENTS})


def set_layer_dtype(layer: Layer, dtype: str) -> None:
    layer._dtype = dtype


def running_statistics(layer: Layer) -> dict[str, Tensor]:
    """A batch norm's, which Paddle holds as parameters that are never trainable."""
    parameters = own_parameters(layer)
    return {name: parameters[name] for name in ("_mean", "_variance") if name in parameters}


def norm_settings(layer: Layer) -> tuple[list[int], float]:
    """The shape and epsilon of Paddle's LayerNorm. Our norms keep theirs under the same names."""
    return layer._normalized_shape, layer._epsilon


def norm_attributes(shape: Sequence[int], epsilon: float) -> dict[str, Any]:
    """The attributes that `norm_settings` reads."""
    return {"_normalized_shape": list(shape), "_epsilon": epsilon}


class PackedLayer(Layer):
    """A layer whose packed tensors `Layer.to` and `amp.decorate` move, and never cast."""

    def __init__(self) -> None:
        super().__init__()
        exempt_from_decorate(self)

    def _is_packed(self, tensor: Tensor) -> bool:
        return True

    def _was_cast_to(self, dtype: Any) -> None:
        pass

    def _apply(self, convert: Callable[..., Tensor], device: Any, dtype: Any, *rest: Any) -> None:
        def keeping_packed(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            return convert(tensor, device, None if self._is_packed(tensor) else dtype, blocking)

        super()._apply(keeping_packed, device, dtype, *rest)
        if dtype is not None:
            self._was_cast_to(dtype)


# Checkpoints


class Conversion:
    """Paddle's reading of the rules ("AOA statements") that turn a file's tensors into a model's.

    `sources` has the file's shapes. `targets` has each whole shape, and its shards' offsets.
    """

    def __init__(
        self,
        rules: Sequence[str],
        sources: Mapping[str, Sequence[int]],
        targets: Mapping[str, tuple[Sequence[int], Sequence[Sequence[int]]]],
    ) -> None:
        from paddle.distributed.flex_checkpoint.aoa.aoa_engine import AOAEngine
        from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeightDesc

        def described(name: str, shape: Sequence[int], offsets: Iterable[Sequence[int]]) -> Any:
            whole = tuple(shape)
            return [ShardedWeightDesc(name, whole, whole, tuple(at), "float32") for at in offsets]

        self._engine = AOAEngine(
            {"aoa_statements": list(rules), "enable_traceback": False},
            {name: described(name, shape, [[0] * len(shape)]) for name, shape in sources.items()},
            {name: described(name, *target) for name, target in targets.items()},
        )

    def shape(self, name: str) -> list[int] | None:
        """None where the rules take the tensor from no file."""
        found = self._engine.output_vars[name]
        return None if found is None else list(found.shape)

    def pieces(self, name: str, part: Sequence[slice]) -> Iterable[tuple[str, Any, list[int], Any]]:
        """Each piece's source, its slices there, the order of its axes, and its slices here."""
        for source, taken, to, steps in self._engine.find_source_slices(name, tuple(part)):
            axes = list(range(len(taken)))
            for step in steps or ():
                if step.startswith("["):  # The other steps are casts.
                    axes = [axes[axis] for axis in ast.literal_eval(step)]
            yield source, taken, axes, to


# Dtypes


def name_of_dtype(dtype: Any) -> str:
    """Such as "bfloat16", from any of the ways in which Paddle and NumPy write a dtype."""
    return paddle.base.data_feeder.convert_dtype(dtype).replace("uint16", "bfloat16")
