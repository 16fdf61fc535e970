"""Runs exported programs as a server would: in a new process, with the default Config."""

import functools
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import paddle


@functools.cache
def onednn_works():
    """A Paddle that was cut down for size may have only a stub of oneDNN, which crashes."""
    with tempfile.TemporaryDirectory() as folder:
        x = np.ones((1, 1, 1, 1), "float32")
        spec = paddle.static.InputSpec.from_numpy(x)
        paddle.jit.save(paddle.nn.Conv2D(1, 1, 1), f"{folder}/conv", [spec])
        try:
            _serve({f"{folder}/conv": [x]}, "cpu", "predictor")
        except subprocess.CalledProcessError as error:
            if error.returncode > 0:  # It was not a signal that ended the process.
                raise
            warnings.warn("oneDNN crashes here, so the predictor runs without it", stacklevel=1)
            return False
    return True


def serve(inputs, device="cpu", loader="predictor"):
    """`inputs` has, by each program's path less its suffix, its list of arrays."""
    if (device, loader) == ("cpu", "predictor") and not onednn_works():
        loader = "predictor without oneDNN"
    return _serve(inputs, device, loader)


def _serve(inputs, device, loader):
    with tempfile.TemporaryDirectory() as folder:
        for index, arrays in enumerate(inputs.values()):
            np.savez(f"{folder}/{index}.npz", *arrays)
        command = [sys.executable, __file__, folder, device, loader, *inputs]
        subprocess.run(command, check=True, timeout=300)
        return {prefix: np.load(f"{folder}/{i}.npy") for i, prefix in enumerate(inputs)}


def _predict(prefix, arrays, device, onednn=True):
    graph = next(p for p in (f"{prefix}.json", f"{prefix}.pdmodel") if Path(p).exists())
    config = paddle.inference.Config(graph, f"{prefix}.pdiparams")
    config.disable_glog_info()
    if not onednn:
        config.disable_mkldnn()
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
    sys.path.insert(0, str(Path(__file__).parents[2]))
    import paddle_ext

    folder, device, loader, *prefixes = sys.argv[1:]
    paddle.set_device(device)
    paddle_ext.load()
    for index, prefix in enumerate(prefixes):
        predict = functools.partial(_predict, onednn=loader == "predictor")
        run = predict if loader.startswith("predictor") else _jit_load
        out = run(prefix, list(np.load(f"{folder}/{index}.npz").values()), device)
        np.save(f"{folder}/{index}.npy", out)
