"""A loaded model through `paddle.jit.save` and the predictor."""

import numpy as np
import paddle
import pytest
from support.models import BFLOAT16_STEPS, assert_near
from support.predictor import serve
from support.tiny_models import DENSE, HIDDEN, IDS, logits

from paddle_ext import add_lora
from paddle_ext.paddleformers import from_pretrained


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_predictor_gives_the_same_logits(folders, name, attention, tmp_path):
    options = {"sliding_window": 5} if name == "gemma3_text" else {}
    options["attn_implementation"], prefix = attention, str(tmp_path / "model")
    model = from_pretrained(folders[name], "weight_only_int4", 64, **options)
    add_lora(model, 4)
    model.model.layers[0].mlp.down_proj.lora_b.set_value(paddle.randn([4, HIDDEN]))
    expected = logits(model)
    paddle.jit.save(model, prefix, [paddle.static.InputSpec([-1, -1], "int64")])
    np.testing.assert_array_equal(logits(model), expected)
    assert_near(serve({prefix: [IDS]})[prefix], expected, BFLOAT16_STEPS)


def test_frequencies_that_depend_on_the_length_are_refused(folders, tmp_path):
    model = from_pretrained(folders["llama"], rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(ValueError, match="rope_type is 'dynamic' or 'longrope'"):
        paddle.jit.save(
            model, str(tmp_path / "model"), [paddle.static.InputSpec([-1, -1], "int64")]
        )
    assert not list(tmp_path.iterdir())
