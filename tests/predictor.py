"""Runs exported programs as a server would: in a new process, with the default Config."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


def serve(inputs, device="cpu", loader="predictor"):
    """`inputs` has, by each program's path less its suffix, its list of arrays."""
    with tempfile.TemporaryDirectory() as folder:
        for index, arrays in enumerate(inputs.values()):
            np.savez(f"{folder}/{index}.npz", *arrays)
        command = [sys.executable, __file__, folder, device, loader, *inputs]
        subprocess.run(command, check=True, timeout=300)
        return {prefix: np.load(f"{folder}/{i}.npy") for i, prefix in enumerate(inputs)}


def _predict(prefix, arrays, device):
    graph = next(p for p in (f"{prefix}.json", f"{prefix}.pdmodel") if Path(p).exists())
    config = paddle.inference.Config(graph, f"{prefix}.pdiparams")
    config.disable_glog_info()
    if device == "gpu":
        config.enable_use_gpu(64, 0)
    predictor = paddle.inference.create_predictor(config)
    for name, array in zip(predictor.get_input_names(), arrays, strict=True):
        predictor.get_input_handle(name).copy_from_cpu(array)
    for _ in range(2):  # The second run reuses what the first has cached.
        predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


def _jit_load(prefix, arrays, device):
    return paddle.jit.load(prefix)(*map(paddle.to_tensor, arrays)).numpy()


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import paddle

    import paddle_ext

    folder, device, loader, *prefixes = sys.argv[1:]
    paddle.set_device(device)
    paddle_ext.load()
    for index, prefix in enumerate(prefixes):
        run = _predict if loader == "predictor" else _jit_load
        out = run(prefix, list(np.load(f"{folder}/{index}.npz").values()), device)
        np.save(f"{folder}/{index}.npy", out)
