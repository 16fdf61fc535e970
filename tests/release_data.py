"""Makes tests/data/cbea429: files and programs that the release of that commit saved.

Run it with that commit's package on the path, once with Paddle 3.3.1 and then with 2.6.2:

    python tests/release_data.py tests/data/cbea429
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
from safetensors.numpy import save_file

import paddle_ext
from paddle_ext.models import quantize_checkpoint

ALGOS = {"int8": -1, "int4": 64, "int2": -1, "int2.5": -1}
PROGRAMS = ("nchw", "nhwc", "quantized", "padded")
X = np.random.default_rng(1).normal(size=(3, 40)).astype("float32")
IMAGES = np.random.default_rng(2).normal(size=(2, 3, 8, 8)).astype("float32")


def randomized(model, seed=0):
    rng = np.random.default_rng(seed)
    for parameter in model.parameters():
        parameter.set_value(rng.normal(0.02, 0.2, parameter.shape).astype("float32"))
    return model


def mlp():
    nn = paddle.nn
    return nn.Sequential(nn.LayerNorm(40), nn.Linear(40, 24), nn.Tanh(), nn.Linear(24, 7))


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


def save_programs(folder):
    nn, results = paddle.nn, {}
    layers = {
        "nchw": [nn.Conv2D(3, 16, 3), nn.Linear(6, 4)],
        "nhwc": [nn.Conv2D(3, 16, 3, data_format="NHWC"), nn.LayerNorm(16), nn.Linear(16, 4)],
        "quantized": [nn.Conv2D(3, 16, 7), nn.Flatten(), nn.Linear(64, 16)],
        "padded": [nn.Conv2D(3, 16, 3), nn.Linear(6, 2)],
    }
    for name in PROGRAMS:
        model, x = randomized(nn.Sequential(*layers[name])), program_input(name)
        (paddle_ext.patch if name.startswith("n") else paddle_ext.quantize)(model)
        results[name] = model(paddle.to_tensor(x)).numpy()
        paddle.jit.save(model, str(folder / name), [paddle.static.InputSpec([-1, *x.shape[1:]])])
    for path in folder.glob("*.pdmodel"):
        drop_call_stacks(path)
    np.savez(folder / "results.npz", **results)


if __name__ == "__main__":
    paddle.set_device("cpu")
    paddle.seed(0)
    root, major = Path(sys.argv[1]), paddle.__version__[0]
    if major == "3":
        save_files(root)
    save_programs(root / f"paddle{major}")
