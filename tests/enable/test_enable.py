"""`enable()` in new processes: on Paddles that we do not know, in servers, and by `run`."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import paddle
import pytest
from support import HAS_GPU, PADDLE_3
from support.gloo import free_addresses
from support.models import randomized

import paddle_ext
from paddle_ext.builder import Target
from paddle_ext.builder.recipe import Recipe
from paddle_ext.builder.toolchain import PADDLE_LIBS

HERE = Path(__file__).parent
RUN = [sys.executable, "-m", "paddle_ext", "run"]
PRELUDE = """
import json, numpy as np, paddle, paddle_ext
from paddle.nn.functional import layer_norm
paddle.set_device("cpu")

def outcome(report, *key):
    return next(each[3:] for each in report.outcomes if each[:3] == key)

def served(width):
    before = paddle_ext.kernel_calls()
    x = paddle.randn([3, width])
    x.stop_gradient = False
    layer_norm(x, width).sum().backward()
    return [name for name, calls in paddle_ext.kernel_calls().items() if calls > before[name]]
"""


def execute(*command, cwd=None, **variables):
    paths = os.pathsep.join(sys.path)
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": paths} | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


def result_of(code):
    """The value of `result` after the code has run in a new process."""
    program = f"{PRELUDE}\n{textwrap.dedent(code)}\nprint(json.dumps(result))"
    done = execute(sys.executable, "-c", program)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def enabled_after(tmp_path_factory):
    """Calls a function of other_kernels.cc, and then `enable`."""
    recipe, library = Recipe(Target.here()), tmp_path_factory.mktemp("kernels") / "other.so"
    command = [*recipe.cxx.command, "-std=c++17", "-shared", "-fPIC", HERE / "other_kernels.cc"]
    command += [f"-I{folder}" for folder in recipe.extension.include_dirs]
    command += [*recipe.extension.extra_compile_args, *PADDLE_LIBS.glob("libphi*.so")]
    subprocess.run([*command, PADDLE_LIBS / "libcommon.so", "-o", library], check=True)
    return lambda change: result_of(f"""
        import ctypes
        ctypes.CDLL("{library}").{change}
        report = paddle_ext.enable()
        result = [*outcome(report, "layer_norm", "cpu", "float32"), served(48), served(96)]
    """)


def test_an_unknown_signature_is_left_to_paddle(enabled_after):
    taken, reason, *served = enabled_after("add_an_attribute()")
    assert (taken, served) == (False, [[], []]) and "signature" in reason


def test_a_kernel_that_computes_something_else_is_left_to_paddle(enabled_after):
    assert enabled_after("negate_out(48)") == [False, "our out differs from Paddle's", [], []]


def test_a_width_that_saves_another_statistic_is_left_to_paddle_both_ways(enabled_after):
    taken, _, *served = enabled_after("save_rstd(96)")
    assert (taken, served) == (True, [["layer_norm", "layer_norm_grad"], []])


def test_a_kernel_that_does_not_support_the_device_counts_as_absent(enabled_after):
    taken, reason, *served = enabled_after("refuse_the_arch()")
    assert (taken, served) == (True, [["layer_norm"]] * 2)
    assert reason.startswith("Paddle has no working kernel")


def test_an_untested_release_gets_only_kernels_that_agree_with_its_own():
    compared, added, stub, calls = result_of("""
        paddle_ext.build_info()
        paddle.__version__ = "9.0.0"
        report = paddle_ext.enable()
        result = [
            outcome(report, "layer_norm", "cpu", "float32"),
            outcome(report, "weight_only_linear", "cpu", "float16"),
            outcome(report, "rank_attention", "cpu", "float32"),
            served(8),
        ]
    """)
    assert (compared[0], added[0], stub[0]) == (True, False, False) and "tested" in added[1]
    assert calls == ["layer_norm", "layer_norm_grad"]


def test_a_script_that_imports_paddle_first_can_enable_and_patch():
    """Paddle 2.6.2 then crashes in the import of `numpy.random`, so we must not need that."""
    script = """
        import paddle, paddle_ext
        paddle.set_device("cpu")

        class Dense(paddle.nn.Linear):
            def forward(self, x):
                return x @ self.weight + self.bias

        print(paddle_ext.enable().serves("layer_norm", "cpu"))
        print(paddle_ext.patch(paddle.nn.Sequential(Dense(4, 4)), {Dense: paddle_ext.nn.Linear}))
    """
    done = execute(sys.executable, "-c", textwrap.dedent(script))
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("True") and "replaced" in done.stdout


def test_an_interrupted_enable_can_be_repeated():
    assert result_of("""
        from paddle_ext import builtin_kernels
        make_samples = builtin_kernels.make_samples

        def interrupted(kernel, *others):
            if kernel == "weight_only_linear":
                raise KeyboardInterrupt
            return make_samples(kernel, *others)

        builtin_kernels.make_samples = interrupted
        try:
            paddle_ext.enable()
        except KeyboardInterrupt:
            builtin_kernels.make_samples = make_samples
            keys = [each[:3] for each in paddle_ext.enable().outcomes]
            result = [len(keys) == len(set(keys)), served(8)]
    """) == [True, ["layer_norm", "layer_norm_grad"]]


def test_importing_enables_nothing_and_enabling_draws_no_random_number():
    before, *draws = result_of("""
        import random
        paddle_ext.load()
        paddle_ext.disable()
        result = [served(8)]
        for between in (paddle_ext.enable, int):
            random.seed(1), np.random.seed(1), paddle.seed(1)
            between()
            result.append([random.random(), np.random.random(), float(paddle.rand([]))])
    """)
    assert before == [] and draws[0] == draws[1]


@pytest.mark.skipif(not paddle.is_compiled_with_cuda(), reason="needs a CUDA build of Paddle")
def test_paddles_gpu_kernels_have_our_signatures_and_wait_for_their_first_call():
    states = result_of("""
        from paddle_ext._runtime import compat
        paddle_ext.build_info()
        compat.has_gpu = lambda: True
        report = paddle_ext.enable()
        names = ["layer_norm", "layer_norm_grad", "weight_only_linear", "weight_dequantize"]
        names += ["weight_only_linear_grad"]
        result = [outcome(report, name, "gpu", "float16")[0] for name in names]
    """)
    assert states == [None] * 5


def test_the_report_says_where_cinn_gets_around_us(monkeypatch):
    utils = paddle.jit.dy2static.utils
    if not hasattr(utils, "infer_use_cinn_backend"):
        pytest.skip("this Paddle's to_static does not default to CINN")
    for available, setting, said in [
        (True, True, True),
        (True, False, False),
        (False, True, False),
    ]:
        monkeypatch.setattr(utils, "cinn_is_available", lambda available=available: available)
        with paddle.utils.environments.EnvironmentVariableGuard(
            utils.ENV_ENABLE_CINN_IN_DY2ST, setting
        ):
            assert ("backend=None" in str(paddle_ext.builtin_kernels.kernel_report())) == said


class Quantized(paddle.nn.Layer):
    """Paddle's own ops only, behind one of oneDNN's."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = paddle.nn.Conv2D(3, 16, 3), paddle.nn.LayerNorm(64)
        weight = paddle.randn([64, 32]).astype("float16")
        for name, tensor in zip(
            ["codes", "scale"], paddle.nn.quant.weight_quantize(weight), strict=True
        ):
            self.register_buffer(name, tensor)

    def forward(self, x):
        x = self.norm(self.conv(x)).astype("float16")
        out = paddle.nn.quant.weight_only_linear(x, self.codes, None, self.scale)
        return out.astype("float32")


def test_an_exported_model_reaches_us_by_jit_load_and_in_the_predictor(tmp_path):
    paddle.set_device("cpu")
    paddle_ext.enable()
    try:
        model, x = Quantized(), paddle.randn([2, 3, 5, 66])
        randomized(model)
        expected = model(x).numpy()
        paddle.jit.save(model, f"{tmp_path}/model", [paddle.static.InputSpec([None, 3, 5, 66])])
    finally:
        paddle_ext.disable()
    np.save(tmp_path / "x.npy", x.numpy())
    loaded, plain, default = result_of(f"""
        from support.predictor import _jit_load, _predict, onednn_works
        paddle_ext.enable()
        arguments, result = ("{tmp_path}/model", [np.load("{tmp_path}/x.npy")], "cpu"), []
        for run, options in [(_jit_load, []), (_predict, [False]), (_predict, [onednn_works()])]:
            before = paddle_ext.kernel_calls()
            out = run(*arguments, *options).tolist()
            calls = paddle_ext.kernel_calls()
            result.append([out, [name for name in calls if calls[name] > before[name]]])
    """)
    assert loaded[1] == plain[1] == ["layer_norm", "weight_only_linear"]
    assert "weight_only_linear" in default[1]
    for out, _ in (loaded, plain, default):  # A last bit of the norm may move its fp16 rounding.
        np.testing.assert_allclose(out, expected, atol=2e-3 * np.abs(expected).max())


TRAINING = """
import os, sys
os.environ["FLAGS_call_stack_level"] = "2"
{first}
import paddle, neighbour

if __name__ == "__main__":
    paddle.set_device("cpu")
    paddle.nn.LayerNorm(8)(paddle.randn([2, 8])).sum().backward()
    print(sys.argv[1:], *paddle.get_flags("FLAGS_call_stack_level").values())
    {last}
"""


SPAWNING = """
import multiprocessing, paddle

def work():
    import sitecustomize
    paddle.set_device("cpu")
    paddle.nn.LayerNorm(8)(paddle.randn([2, 8]))
    print(sitecustomize.OWN)

if __name__ == "__main__":
    (child := multiprocessing.get_context("spawn").Process(target=work)).start()
    child.join()
"""
UNSERVED = """
import paddle

class MyRMSNorm(paddle.nn.Layer):
    def forward(self, x):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True))

paddle.set_device("cpu")
layers = [paddle.nn.Linear(8, 8, bias_attr=False) for _ in range(2)]
paddle.nn.Sequential(*layers, MyRMSNorm(), paddle.nn.BatchNorm1D(8))(paddle.randn([2, 8]))
"""


def training_script(folder, first="", last=""):
    (folder / "neighbour.py").touch()
    (folder / "train.py").write_text(TRAINING.format(first=first, last=last))
    return folder / "train.py"


def counts_in(stderr):
    lines = stderr.partition("served these calls:\n")[2].partition("It left")[0].splitlines()
    return {words[0]: int(words[1]) for words in map(str.split, lines)}


@pytest.mark.parametrize(
    ("first", "last", "status"),
    [
        ("", "", 0),
        ("from paddle_ext.nn import Linear", "sys.exit(7)", 7),
        ("", "raise ValueError('its own')", 1),
    ],
)
def test_run_keeps_a_scripts_arguments_flags_and_status(tmp_path, first, last, status):
    done = execute(*RUN, training_script(tmp_path, first, last), "--", "--help", "run")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, "['--', '--help', 'run'] 2")
    assert counts_in(done.stderr) == {"layer_norm": 1, "layer_norm_grad": 1}
    assert ("ValueError: its own" in done.stderr) == (status == 1)


def test_under_run_an_exit_handler_can_pickle_the_scripts_classes(tmp_path):
    first = "import atexit, pickle\nclass Own: pass"
    last = "atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))).__name__))"
    done = execute(*RUN, training_script(tmp_path, first, last))
    assert done.stdout.splitlines()[-1] == "Own", done.stderr


def test_run_takes_a_module(tmp_path):
    training_script(tmp_path)
    done = execute(*RUN, "-m", "train", "-m", "x", cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == "['-m', 'x'] 2", done.stderr
    assert counts_in(done.stderr) == {"layer_norm": 1, "layer_norm_grad": 1}


def test_run_enables_a_spawned_process_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = 7")
    (tmp_path / "train.py").write_text(SPAWNING)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    done = execute(*RUN, tmp_path / "train.py", PYTHONPATH=paths)
    assert done.stdout.splitlines()[-1] == "7", done.stderr
    assert counts_in(done.stderr.partition("paddle_ext served no call.")[0]) == {"layer_norm": 1}


def test_run_names_the_layers_that_need_patch(tmp_path):
    (tmp_path / "train.py").write_text(UNSERVED)
    lines = execute(*RUN, tmp_path / "train.py").stderr.splitlines()
    assert lines[(first := lines.index("paddle_ext served no call.")) + 1 : first + 4] == [
        "It left these layers to Paddle:",
        "2 of paddle.nn.Linear, run as a matmul: call paddle_ext.patch(model)",
        "1 of MyRMSNorm, written in plain ops: "
        "call paddle_ext.patch(model, {MyRMSNorm: paddle_ext.nn.RMSNorm})",
    ]


def test_run_names_a_missing_script(tmp_path):
    done = execute(*RUN, "-m", "absent.module")
    assert done.returncode == 2 and "absent.module; with -m it must be a module" in done.stderr
    done = execute(*RUN, tmp_path / "absent.py")
    assert done.returncode == 2 and "absent.py; it must be a Python file" in done.stderr


@pytest.mark.skipif(HAS_GPU or not PADDLE_3, reason="needs a CPU build's launcher")
@pytest.mark.parametrize("is_outside", [False, True])
def test_run_works_under_and_around_paddles_launcher(tmp_path, is_outside):
    outside, inside = (RUN, []) if is_outside else ([sys.executable], RUN)
    launch = [*outside, "-m", "paddle.distributed.launch", "--nproc_per_node", "2"]
    launch += ["--host", "127.0.0.1", "--master", *free_addresses(1), "--log_dir", tmp_path]
    done = execute(*launch, *inside, training_script(tmp_path), cwd=tmp_path, no_proxy="127.0.0.1")
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        log = (tmp_path / f"workerlog.{rank}").read_text()
        assert counts_in(log) == {"layer_norm": 1, "layer_norm_grad": 1}
