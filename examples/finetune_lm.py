"""Quantize a language model, fine-tune LoRA adapters on a text file, and generate.

python examples/finetune_lm.py LICENSE
"""

from __future__ import annotations

import argparse
import copy
import math
import sys
import time
from pathlib import Path
from typing import Any

import llama
import numpy as np
import paddle
from huggingface_hub import snapshot_download
from paddle import Tensor
from paddle.nn import Layer
from tokenizers import Tokenizer
from tqdm import tqdm

import paddle_ext

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.safetensors", "*.json"]))


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Any line end becomes a newline."""
    is_utf16 = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
    try:
        return path.read_text("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeError as error:
        raise ValueError(
            f"{path} must be UTF-8, or UTF-16 with a byte-order mark ({error})"
        ) from None


def loss_of(model: Layer, ids: Tensor) -> Tensor:
    return paddle.nn.functional.cross_entropy(model(ids[:-1]), ids[1:])


@paddle.no_grad()
def perplexity(model: Layer, windows: list[Tensor]) -> float:
    losses = [float(loss_of(model, ids)) for ids in tqdm(windows, "perplexity", leave=False)]
    return math.exp(np.average(losses, weights=[len(ids) - 1 for ids in windows]))


def mebibytes(model: Layer) -> float:
    return sum(math.prod(t.shape) * t.element_size() for t in model.state_dict().values()) / 2**20


def quantized(model: Layer, choice: str) -> Layer:
    """`choice` is an algo less its prefix, and perhaps a group size: int8, or int4:64."""
    algo, _, group_size = choice.partition(":")
    model = copy.deepcopy(model)
    paddle_ext.patch(model, {llama.RMSNorm: paddle_ext.nn.RMSNorm})
    paddle_ext.quantize(model, f"weight_only_{algo}", int(group_size or -1))
    return model


class PlainLoRA(Layer):
    """A LoRALinear's twin, on its dequantized weight, in Paddle's own ops."""

    def __init__(self, plain: paddle.nn.Linear, ours: paddle_ext.nn.LoRALinear) -> None:
        super().__init__()
        plain.weight.set_value(ours.base.dequantized())
        self.base, self.scaling = plain, ours.scaling
        self.lora_a, self.lora_b = copy.deepcopy([ours.lora_a, ours.lora_b])

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ self.lora_a @ self.lora_b * self.scaling


def make_twin(plain: Layer, ours: Layer) -> None:
    for parameter in plain.parameters(include_sublayers=False):
        parameter.trainable = False
    for name, child in ours.named_children():
        twin = getattr(plain, name)
        if isinstance(child, paddle_ext.nn.LoRALinear):
            twin.weight.trainable = False
            setattr(plain, name, PlainLoRA(twin, child))
        else:
            make_twin(twin, child)


def with_fp8_gradient(model: Layer) -> Layer:
    model = copy.deepcopy(model)
    for layer in model.sublayers():
        if isinstance(layer, paddle_ext.nn.WeightOnlyLinear):
            layer.grad_precision = "fp8"
    return model


def fine_tune(model: Layer, windows: list[Tensor], steps: int, rate: float) -> list[float]:
    optimizer = paddle.optimizer.Adam(
        rate, parameters=[p for p in model.parameters() if p.trainable]
    )
    losses = []
    for step in tqdm(range(steps), "fine-tuning"):
        loss = loss_of(model, windows[step % len(windows)])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


@paddle.no_grad()
def generate(model: Layer, prompt: list[int], count: int) -> tuple[list[int], float]:
    """The likeliest `count` tokens after the prompt, and how many it makes a second."""
    cache: llama.Cache = {}
    if len(prompt) > 1:
        model(paddle.to_tensor(prompt[:-1]), cache)
    ids, start = list(prompt), time.perf_counter()
    for _ in tqdm(range(count), "generating", leave=False):
        ids.append(int(model(paddle.to_tensor(ids[-1:]), cache)[-1].argmax()))
    return ids, count / (time.perf_counter() - start)


def run(options: argparse.Namespace) -> None:
    paddle.seed(0)
    text, folder = read_text(options.text), Path(options.model)
    folder = folder if folder.is_dir() else download(options.model)
    tokenizer: Any = Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    if hasattr(
        tokenizer, "compile"
    ):  # tokenizers 1.0 needs this step, and earlier releases lack it.
        tokenizer = tokenizer.compile()
    ids = tokenizer.encode(text).ids[: options.tokens]
    if len(ids) < 2:
        raise ValueError(f"{options.text} gives {len(ids)} tokens; it must give 2 or more")
    starts = range(0, len(ids) - 1, options.window)
    windows = [paddle.to_tensor(ids[start : start + options.window + 1]) for start in starts]

    prompt = tokenizer.encode(options.prompt).ids or ids[:16]

    plain = model = llama.load(folder)
    print(
        f"{len(ids)} tokens\n{'weights':10} {'MiB':>8} {'perplexity':>11} {'tokens a second':>16}"
    )
    for choice in ["float32", *options.algos]:
        model = plain if choice == "float32" else quantized(plain, choice)
        quality, speed = perplexity(model, windows), generate(model, prompt, options.new_tokens)[1]
        print(f"{choice:10} {mebibytes(model):8.1f} {quality:11.3f} {speed:16.1f}", flush=True)

    paddle_ext.add_lora(model, options.rank)
    make_twin(plain, model)
    trained = {options.algos[-1]: model, "dequantized": plain}
    if options.fp8:
        trained["fp8 gradient"] = with_fp8_gradient(model)
    curves = [fine_tune(each, windows, options.steps, options.rate) for each in trained.values()]
    print("\nThe loss. The dequantized weights are in Paddle's own layers.")
    print("step", *(f"{name:>12}" for name in trained))
    for step, losses in enumerate(zip(*curves, strict=True), 1):
        print(f"{step:4}", *(f"{loss:12.4f}" for loss in losses))
    if options.save:
        paddle_ext.save_lora(model, options.save)
    print(f"\nperplexity on the same text after fine-tuning: {perplexity(model, windows):.3f}\n")
    print(tokenizer.decode(generate(model, prompt, options.new_tokens)[0]))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be 1 or more")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="the file to measure and fine-tune on")
    add("--model", default=MODEL, help="a hub name or a folder")
    add("--algos", nargs="+", default=["int8", "int4:64"], help="the last is fine-tuned")
    add("--tokens", type=positive, default=4096, help="how much of the text to use")
    add("--window", type=positive, default=128, help="tokens in a step")
    add("--steps", type=positive, default=40, help="of fine-tuning")
    add("--rank", type=positive, default=8, help="of the adapters")
    add("--rate", type=float, default=1e-3, help="Adam's learning rate")
    add("--fp8", action="store_true", help="fine-tune once more, with an 8-bit gradient")
    add("--save", type=Path, help="a file for the adapters")
    add("--prompt", default="", help="if empty, the start of the text")
    add("--new-tokens", type=positive, default=32, help="how many to generate")
    options = parser.parse_args(argv)
    if options.save and not options.save.parent.is_dir():
        parser.error(f"--save is {options.save}; its folder must exist")
    if options.fp8 and options.algos[-1].startswith("int2"):
        parser.error(f"the last of --algos is {options.algos[-1]}; --fp8 needs int8 or int4")
    try:
        run(options)
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
