"""Shows which of the ops on whole layers a model calls."""

from unittest import mock

from paddle_ext._runtime.dispatch import OneFormOp


def fused_calls():
    """Gives the name and the attributes of each call of the fused ops."""
    return mock.patch.object(OneFormOp, "__call__", autospec=True, side_effect=OneFormOp.__call__)


def names(spy):
    return [call.args[0].name for call in spy.call_args_list]


def modes(spy):
    return [call.args[2][1] for call in spy.call_args_list if call.args[0].name == "gated_mlp"]
