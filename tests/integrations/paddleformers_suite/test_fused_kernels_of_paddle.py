"""The choice of Paddle's attention and rotary kernels. They need a GPU, so these are stand-ins."""

import importlib

import numpy as np
import paddle
import pytest
from support.models import assert_near
from support.tiny_models import CONFIGS, DENSE, IDS, gradients, logits

from paddle_ext import SetupError
from paddle_ext.paddleformers import attention, from_pretrained

SETTINGS = {"gemma3_text": {"sliding_window": 4, "query_pre_attn_scalar": 9}}
SETTINGS["gemma3_text"]["layer_types"] = ["sliding_attention", "full_attention"]
POSITIONS = np.array([[*range(7), *range(5)], range(3, 15)])
ENDS = np.array([[7] * 7 + [12] * 5, [12] * 12], "int32")[:, None, :, None]


@pytest.fixture
def calls(monkeypatch):
    """Installs both kernels as Paddle documents them."""
    calls = []

    def flashmask(query, key, value, startend_row_indices, causal):
        calls.append("flashmask")
        rows = paddle.arange(query.shape[1], dtype="int32").unsqueeze(1)
        is_seen = (rows >= rows.T) & (rows < startend_row_indices.transpose([0, 1, 3, 2]))
        assert causal
        return paddle.nn.functional.scaled_dot_product_attention(query, key, value, is_seen)

    def rope(q, *, sin, cos, use_neox_rotary_style):
        calls.append("rope")
        assert sin.shape == cos.shape == [1, q.shape[1], 1, q.shape[3]]
        if use_neox_rotary_style:
            turned = paddle.stack([-q[..., 1::2], q[..., ::2]], -1).flatten(-2)
        else:
            turned = paddle.concat([-q.chunk(2, -1)[1], q.chunk(2, -1)[0]], -1)
        return q * cos + turned * sin, None, None

    module = importlib.import_module("paddleformers.nn.attention.flashmask_attention")
    monkeypatch.setattr(module, "flashmask_attention", flashmask)
    monkeypatch.setattr(paddle.incubate.nn.functional, "fused_rotary_position_embedding", rope)
    return calls


def packed_logits(model):
    tensors = {"position_ids": POSITIONS, "attn_mask_startend_row_indices": ENDS}
    tensors = {key: paddle.to_tensor(array) for key, array in tensors.items()}
    return model(paddle.to_tensor(IDS), **tensors, return_dict=True).logits


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("choice", attention.FUSED)
def test_packed_documents_give_what_each_gives_alone(folders, calls, name, choice):
    settings = SETTINGS.get(name, {})
    model = from_pretrained(folders[name], attn_implementation=choice, **settings)
    plain = from_pretrained(folders[name], **settings)
    calls.clear()
    found = packed_logits(model)
    assert calls == ["flashmask"] * 2 * (choice == "flashmask")
    alone = [logits(plain, IDS[:1, :7]), logits(plain, IDS[:1, 7:])]
    assert_near(found, paddle.concat([paddle.concat(alone, 1), logits(plain, IDS[1:])]))
    mask = paddle.to_tensor(np.arange(12) >= [[0], [3]])
    found, expected = (m(paddle.to_tensor(IDS), attention_mask=mask) for m in (model, plain))
    assert_near(found[0][:, 3:], expected[0][:, 3:])


@pytest.mark.parametrize("name", CONFIGS)
def test_the_fused_rotary_kernel_follows_the_positions(folders, calls, name):
    model = from_pretrained(folders[name], apply_rope_fusion=True, **SETTINGS.get(name, {}))
    plain = from_pretrained(folders[name], **SETTINGS.get(name, {}))
    calls.clear()
    found, expected = gradients(model), gradients(plain)
    assert calls == ["rope"] * 4 and found.keys() == expected.keys()
    for key in found:
        assert_near(found[key], expected[key])
    assert_near(packed_logits(model), packed_logits(plain))


def test_a_kernel_that_is_missing_or_wrong_is_not_chosen(folders, monkeypatch):
    model = from_pretrained(folders["llama"], apply_rope_fusion=True)
    assert model.model.rotary_emb.for_kernel is None
    assert model.config._attn_implementation == "eager"
    monkeypatch.setattr(
        paddle.incubate.nn.functional, "fused_rotary_position_embedding", lambda q, **_: [q * 1]
    )
    assert not from_pretrained(folders["llama"], apply_rope_fusion=True).model.rotary_emb.for_kernel
    with pytest.raises(SetupError, match=r"attn_implementation is 'flashmask', which fails on cpu"):
        from_pretrained(folders["llama"], attn_implementation="flashmask")
    with pytest.raises(ValueError, match=r"attn_implementation is 'flash'; it must be 'eager' or"):
        from_pretrained(folders["llama"], attn_implementation="flash")


def test_a_gpu_gets_the_fastest_that_works(folders, monkeypatch, request):
    config = from_pretrained(folders["llama"]).config
    monkeypatch.setattr(attention, "has_gpu", lambda: True)
    assert attention.fastest(config) == "sdpa"
    request.getfixturevalue("calls")
    assert attention.fastest(config) == "flashmask"
