"""Load a language model in int4, fine-tune LoRA adapters on a text file, and generate.

python examples/finetune_lm.py LICENSE --save adapter
"""

from __future__ import annotations

import argparse
import copy
import math
import sys
import time
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer
from tqdm import tqdm

import paddle_ext
from paddle_ext.paddleformers import from_pretrained, load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} must be UTF-8 ({error})") from None


def load(name: str, choice: str) -> Layer:
    """`choice` is "float", or an algo less its prefix and perhaps a group size: int8, int4:64."""
    algo, _, group_size = choice.partition(":")
    if algo == "float":
        return from_pretrained(name)
    return from_pretrained(name, f"weight_only_{algo}", int(group_size or -1))


def loss_of(model: Layer, ids: Tensor) -> Tensor:
    logits = model(ids[None, :-1], return_dict=True).logits[0]
    return paddle.nn.functional.cross_entropy(logits.astype("float32"), ids[1:])


@paddle.no_grad()
def perplexity(model: Layer, windows: list[Tensor]) -> float:
    model.eval()
    losses = [float(loss_of(model, ids)) for ids in tqdm(windows, "perplexity", leave=False)]
    return math.exp(np.average(losses, weights=[len(ids) - 1 for ids in windows]))


def mebibytes(model: Layer) -> float:
    tensors = {id(tensor): tensor for tensor in model.state_dict().values()}.values()
    return sum(math.prod(t.shape) * t.element_size() for t in tensors) / 2**20


def fine_tune(model: Layer, windows: list[Tensor], steps: int, rate: float) -> list[float]:
    model.train()
    parameters = [parameter for parameter in model.parameters() if parameter.trainable]
    optimizer, losses = paddle.optimizer.Adam(rate, parameters=parameters), []
    for step in tqdm(range(steps), "fine-tuning"):
        loss = loss_of(model, windows[step % len(windows)])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


def with_fp8_gradient(model: Layer) -> Layer:
    model = copy.deepcopy(model)
    for layer in model.sublayers():
        if isinstance(layer, paddle_ext.nn.WeightOnlyLinear):
            layer.grad_precision = "fp8"
    return model


def generate(model: Layer, prompt: list[int], count: int) -> tuple[list[int], float]:
    """The likeliest tokens after the prompt, up to `count`, and how many it makes a second."""
    model.eval()
    start = time.perf_counter()
    ids = model.generate(paddle.to_tensor([prompt]), max_new_tokens=count)[0][0].tolist()
    return ids, len(ids) / (time.perf_counter() - start)


def run(options: argparse.Namespace) -> None:
    paddle.seed(0)
    text, tokenizer = read_text(options.text), load_tokenizer(options.model)
    ids = tokenizer.encode(text)[: options.tokens]
    if len(ids) < 2:
        raise ValueError(f"{options.text} gives {len(ids)} tokens; it must give 2 or more")
    starts = range(0, len(ids) - 1, options.window)
    windows = [paddle.to_tensor(ids[start : start + options.window + 1]) for start in starts]
    prompt = tokenizer.encode(options.prompt) if options.prompt else ids[:16]

    print(f"{len(ids)} tokens")
    print(f"{'weights':10} {'MiB':>8} {'perplexity':>11} {'tokens a second':>16}")
    for choice in options.algos:
        model = load(options.model, choice)
        quality, speed = perplexity(model, windows), generate(model, prompt, options.new_tokens)[1]
        print(f"{choice:10} {mebibytes(model):8.1f} {quality:11.3f} {speed:16.1f}", flush=True)

    paddle_ext.add_lora(model, options.rank)
    trained = {options.algos[-1]: model}
    if options.fp8:
        trained["fp8 gradient"] = with_fp8_gradient(model)
    curves = [fine_tune(each, windows, options.steps, options.rate) for each in trained.values()]
    print("\nThe loss:\nstep", *(f"{name:>12}" for name in trained))
    for step, losses in enumerate(zip(*curves, strict=True), 1):
        print(f"{step:4}", *(f"{loss:12.4f}" for loss in losses))
    if options.save:
        paddle_ext.save_lora(model, options.save, format="peft")
    print(f"\nperplexity on the same text after fine-tuning: {perplexity(model, windows):.3f}\n")
    print(tokenizer.decode(prompt + generate(model, prompt, options.new_tokens)[0]))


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
    add("--algos", nargs="+", default=["int4:64"], help="such as float or int8; the last is tuned")
    add("--tokens", type=positive, default=4096, help="how much of the text to use")
    add("--window", type=positive, default=128, help="tokens in a step")
    add("--steps", type=positive, default=40, help="of fine-tuning")
    add("--rank", type=positive, default=8, help="of the adapters")
    add("--rate", type=float, default=1e-3, help="Adam's learning rate")
    add("--fp8", action="store_true", help="fine-tune once more, with an 8-bit gradient")
    add("--save", type=Path, help="a folder for the adapter, in PEFT's format")
    add("--prompt", default="", help="if empty, the start of the text")
    add("--new-tokens", type=positive, default=32, help="how many to generate")
    options = parser.parse_args(argv)
    if options.save and (not options.save.parent.is_dir() or options.save.is_file()):
        parser.error(f"--save is {options.save}; it must name a folder, in a folder that exists")
    if options.fp8 and not options.algos[-1].startswith(("int4", "int8")):
        parser.error(f"the last of --algos is {options.algos[-1]}; --fp8 needs int8 or int4")
    try:
        run(options)
    except (ValueError, OSError, paddle_ext.SetupError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
