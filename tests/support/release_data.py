"""Makes tests/data/<commit>: the files and programs that the release of that commit saved.

Run it from tests/ with that commit's package on the path, once with Paddle 3.3.1 and the extra
`paddleformers`, and then with Paddle 2.6.2:

    python -m support.release_data data/e937768
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
from safetensors.numpy import save_file

import paddle_ext
from paddle_ext.models import quantize_checkpoint
from support import DATA, tiny_models
from support.models import adapt, mlp, randomized

ALGOS = {"int8": -1, "int4": 64, "int2": -1, "int2.5": -1}
PROGRAMS = ("nchw", "nhwc", "quantized", "padded")
VERSION_2 = ("zero_point", "act_order", "fp8", "adapted")
X = np.random.default_rng(1).normal(size=(3, 40)).astype("float32")
IMAGES = np.random.default_rng(2).normal(size=(2, 3, 8, 8)).astype("float32")


def program_input(name):
    return IMAGES.transpose(0, 2, 3, 1).copy() if name == "nhwc" else IMAGES


def save_files(folder):
    results = {}
    for algo, group_size in ALGOS.items():
        model = randomized(mlp())
        paddle_ext.quantize(model, f"weight_only_{algo}", group_size)
        paddle_ext.save_quantized(model, folder / f"{algo}.safetensors")
        results[algo] = model(paddle.to_tensor(X)).numpy()
    paddle_ext.add_lora(model, rank=2, alpha=6)
    for layer in (model[1], model[3]):
        layer.lora_b.set_value(paddle.randn(layer.lora_b.shape))
    paddle_ext.save_lora(model, folder / "lora.safetensors")
    paddle_ext.save_quantized(model, folder / "adapted.safetensors")
    results["lora"] = model(paddle.to_tensor(X)).numpy()

    with tempfile.NamedTemporaryFile() as source:
        state = {name: t.numpy().T.copy() for name, t in randomized(mlp()).state_dict().items()}
        save_file(state, source.name, {"format": "pt"})
        quantize_checkpoint(source.name, folder / "command.safetensors", exclude="3")
    paddle_ext.load_quantized(model := mlp(), folder / "command.safetensors")
    results["command"] = model(paddle.to_tensor(X)).numpy()
    np.savez(folder / "results.npz", **results)


def drop_call_stacks(path):
    """Paddle 2.6 stores the Python call stack of each op, with the paths of its files."""
    program = paddle.base.proto.framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for attr in (attr for block in program.blocks for op in block.ops for attr in op.attrs):
        if attr.name == "op_callstack":
            del attr.strings[:]
    path.write_bytes(program.SerializeToString())


def first_programs():
    nn = paddle.nn
    layers = {
        "nchw": [nn.Conv2D(3, 16, 3), nn.Linear(6, 4)],
        "nhwc": [nn.Conv2D(3, 16, 3, data_format="NHWC"), nn.LayerNorm(16), nn.Linear(16, 4)],
        "quantized": [nn.Conv2D(3, 16, 7), nn.Flatten(), nn.Linear(64, 16)],
        "padded": [nn.Conv2D(3, 16, 3), nn.Linear(6, 2)],
    }
    for name in PROGRAMS:
        model, x = randomized(nn.Sequential(*layers[name])), program_input(name)
        (paddle_ext.patch if name.startswith("n") else paddle_ext.quantize)(model)
        yield name, model, x


class Published(paddle.nn.Layer):
    """The model of the checkpoints in tests/data/published."""

    def __init__(self, width):
        super().__init__()
        self.up = paddle.nn.Linear(width, 32)
        self.down, self.head = (paddle.nn.Linear(32, 32, bias_attr=False) for _ in range(2))

    def forward(self, x):
        return self.head(self.down(self.up(x)))


def float_model(name):
    """The model that the file `name` of VERSION_2 loads into, and its input."""
    if name == "act_order":
        return Published(192), np.random.default_rng(3).normal(size=(3, 192)).astype("float32")
    return mlp(), X


def version_2_models():
    for name in VERSION_2:
        model, x = float_model(name)
        if name == "act_order":
            paddle_ext.load_quantized(model, DATA / "published/gptq_4bit_act_order")
        else:
            option = {"grad_precision": "fp8"} if name == "fp8" else {"zero_point": True}
            paddle_ext.quantize(randomized(model), "weight_only_int4", 64, **option)
        if name == "adapted":
            adapt(model, 2, 6, also_train="0")
            model[0].weight.set_value(2 * model[0].weight)
        yield name, model, x


def save_version_2_files(folder):
    results = {}
    for name, model, x in version_2_models():
        paddle_ext.save_quantized(model, folder / f"{name}.safetensors")
        results[name] = model(paddle.to_tensor(x)).numpy()
    paddle_ext.save_lora(model, folder / "lora.safetensors")
    paddle_ext.save_lora(model, folder / "peft", format="peft")
    paddle.save(model.state_dict(), str(folder / "adapted.pdparams"))
    np.savez(folder / "results.npz", **results, **dict(save_folders(folder)))
    save_checkpoint(folder)


def save_folders(folder):
    from paddle_ext.cli import main
    from paddle_ext.paddleformers import from_pretrained, save_pretrained

    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "model")
        tiny_models.write("ernie4_5", source, num_hidden_layers=1, pad_token_id=None)
        main(["quantize", str(source), str(folder / "command"), "--folder", "--zero-point"])
        adapt(model := from_pretrained(source, "weight_only_int4", 64), 2, also_train="model.norm")
        model.config.name_or_path = ""
        save_pretrained(model, folder / "tuned")
    for name in ("command", "tuned"):
        yield name, tiny_models.logits(from_pretrained(folder / name)).numpy()


UNIFIED = dict.fromkeys(["save_checkpoint_format", "load_checkpoint_format"], "unified_checkpoint")


def to_train(folder):
    from paddle_ext.paddleformers import from_pretrained

    paddle_ext.add_lora(model := from_pretrained(folder / "command"), 2, also_train="model.norm")
    return model


def save_checkpoint(folder):
    """A Trainer's checkpoint after three of six steps, and the trained tensors after all six."""
    with tempfile.TemporaryDirectory() as scratch:
        on_a_cpu = {"device": "cpu", "amp_master_grad": False}
        tiny_models.train(model := to_train(folder), scratch, **on_a_cpu, **UNIFIED)
        unread = shutil.ignore_patterns("training_args.bin", "rng_state*")
        shutil.copytree(Path(scratch, "checkpoint-3"), folder / "checkpoint-3", ignore=unread)
    trained = {n: p.numpy() for n, p in model.named_parameters() if not p.stop_gradient}
    np.savez(folder / "trained.npz", **trained)


def save_programs(folder, models):
    results = {}
    for name, model, x in models:
        results[name] = model(paddle.to_tensor(x)).numpy()
        paddle.jit.save(model, str(folder / name), [paddle.static.InputSpec([-1, *x.shape[1:]])])
    for path in folder.glob("*.pdmodel"):
        drop_call_stacks(path)
    np.savez(folder / "results.npz", **results)


if __name__ == "__main__":
    paddle.set_device("cpu")
    paddle.seed(0)
    root, major = Path(sys.argv[1]), paddle.__version__[0]
    is_first = root.name == "cbea429"
    if major == "3":
        (save_files if is_first else save_version_2_files)(root)
    save_programs(root / f"paddle{major}", first_programs() if is_first else version_2_models())
