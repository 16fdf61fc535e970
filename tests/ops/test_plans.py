"""The choice of GPU kernel is a pure function, so it is tested without a GPU."""

import pytest

from paddle_ext import kernel_for
from paddle_ext.library import A100, H100, Gpu

MIB = 1 << 20
RTX_3090 = Gpu(86, 82, 99 * 1024)


def norm_grad(rows, width, dtype="bfloat16", op="layer_norm_grad", **options):
    x, parameter, statistic = ([rows, width], dtype), ([width], dtype), ([rows], "float32")
    tensors = {"x": x, "scale": parameter, "bias": parameter, "out_grad": x}
    return kernel_for(op, **tensors, mean=statistic, variance=statistic, **{"gpu": H100, **options})


@pytest.mark.parametrize(
    ("gpu", "width", "kernel"),
    [
        (H100, 1133, "fast"),
        (H100, 8192, "fast"),
        (H100, 8200, "fast, cluster"),
        (H100, 65536, "fast, cluster"),
        (H100, 65544, "generic"),
        (A100, 8192, "fast"),
        (A100, 8200, "generic"),
        (RTX_3090, 4096, "fast"),
    ],
)
def test_a_row_stays_on_chip_where_it_fits(gpu, width, kernel):
    assert norm_grad(4096, width, gpu=gpu).name == kernel


def test_few_rows_and_frozen_parameters_take_one_launch():
    frozen = norm_grad(16384, 4096, op="layer_norm_grad_for_x")
    assert norm_grad(512, 4096) == frozen == ("rows and strips", 0)
    assert norm_grad(512, 4096, variant="fast").name == norm_grad(512, 4099).name == "fast"


def test_variants():
    assert norm_grad(64, 64, variant="generic").name == "generic"
    with pytest.raises(ValueError, match=r"variant is 'fast'.*sm_80"):
        norm_grad(64, 16384, variant="fast", gpu=A100)


@pytest.mark.parametrize("width", [64, 1133, 4096, 32768, 1 << 20])
def test_the_norm_workspace_does_not_grow_with_the_rows(width):
    assert norm_grad(1 << 16, width) == norm_grad(2**40 // width, width)
    assert kernel_for("layer_norm", x=([1 << 16, width], "float16")).workspace_bytes == 0


def test_frozen_parameters_need_no_workspace():
    assert norm_grad(4096, 4096, op="layer_norm_grad_for_x").workspace_bytes == 0


def test_a_frozen_weight_costs_no_gemm():
    tensors = {"input": [64, 32], "weight": [32, 16], "bias": [16], "out_grad": [64, 16]}
    specs = {name: (shape, "float32") for name, shape in tensors.items()}
    assert kernel_for("linear_v2_grad_for_bias", **specs).name == "column sum"


@pytest.mark.parametrize("m", [1, 16, 128, 512, 2048, 65536])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (11008, 4096), (28672, 8192), (262144, 16384)])
def test_the_weight_only_workspace_is_bounded(m, n, k):
    tensors = {
        "x": ([m, k], "float16"),
        "weight": ([n, k], "int8"),
        "weight_scale": ([n], "float16"),
    }
    for gpu in (H100, A100):
        forward = kernel_for("weight_only_linear", gpu=gpu, **tensors)
        backward = kernel_for(
            "weight_only_linear_grad", gpu=gpu, **tensors, out_grad=([m, n], "float16")
        )
        assert max(forward.workspace_bytes, backward.workspace_bytes) < 64 * MIB


@pytest.mark.parametrize(
    ("rows", "d", "c"), [(4096, 128, 128), (1 << 22, 512, 256), (8192, 4096, 4096)]
)
def test_rank_attention_needs_no_temporary_for_each_instance(rows, d, c):
    tensors = {"x": ([rows, d], "float32"), "rank_offset": ([rows, 7], "int32")}
    tensors |= {"rank_param": ([9 * d, c], "float32")}
    indices = 80 * rows
    assert kernel_for("rank_attention_out", **tensors).workspace_bytes < indices
    for op in ("rank_attention_grad_for_x", "rank_attention_grad_for_rank_param"):
        kernel = kernel_for(op, **tensors, out_grad=([rows, c], "float32"))
        assert kernel.workspace_bytes < 64 * MIB + indices


def weight_only(m, gpu=H100, bits=8, n=4096):
    tensors = {"x": ([m, 4096], "float16"), "weight": ([n * bits // 8, 4096], "int8")}
    tensors |= {"weight_scale": ([n], "float16"), "weight_dtype": f"int{bits}"}
    return kernel_for("weight_only_linear", gpu=gpu, **tensors).name


def test_weight_only_products_are_fused_until_the_crossover():
    for gpu, last, fused in [(H100, 32768, "wgmma"), (A100, 672, "mma.sync")]:
        assert (
            weight_only(1, gpu, 4, 2048)
            == weight_only(8, gpu, 8, 2048)
            == "fused, direct, 8 tokens, 16 wide"
        )
        assert weight_only(16, gpu, 4, 2048) == "fused, direct, 16 tokens, 32 wide"
        for m in (17, 512, last):
            assert weight_only(m, gpu, 4).startswith(f"fused, {fused}")
        assert weight_only(last + 1, gpu, 4) == weight_only(32769, gpu, 4) == "dequantize, cuBLASLt"
    assert weight_only(8, bits=4, n=28672) == "fused, direct, 8 tokens, 32 wide"
    assert weight_only(16, bits=4, n=57344) == "fused, direct, 16 tokens, 32 wide"
    assert weight_only(16, bits=4, n=114688) == "fused, wgmma, 16 tokens"
    assert weight_only(20000, bits=4, n=11008) == "fused, wgmma, 256 tokens"
    assert weight_only(17, Gpu(120, 170, 99 * 1024)).startswith("fused, mma.sync")


def crossover(gpu):
    return next(m for m in range(128, 1 << 16, 128) if "cuBLAS" in weight_only(m, gpu, 4))


def test_the_crossover_follows_a_gpus_rates():
    """Slower memory makes panels cost more, and slower tensor cores make every row do so."""
    assert 256 < crossover(A100) < crossover(A100._replace(bytes_per_cycle=6))
    assert crossover(A100._replace(fmas_per_cycle=256)) < crossover(A100)
    with pytest.raises(ValueError, match="gpu has the rates 0 and 1024; both must be positive"):
        weight_only(1, A100._replace(bytes_per_cycle=0))


def test_a_small_product_takes_a_narrow_tile():
    assert weight_only(64, n=1024 * 8).endswith("64 tokens, 64 wide")


@pytest.mark.parametrize("m", [300, 3000, 20000])
def test_a_long_sum_is_split(m):
    tensors = {"x": ([m, 27648], "float16"), "weight": ([5120, 27648], "int8")}
    kernel = kernel_for("weight_only_linear", gpu=H100, weight_scale=([5120], "float16"), **tensors)
    assert kernel.name.startswith("fused")
    assert kernel.name.endswith("split in a cluster") or (m == 300 and kernel.workspace_bytes > 0)


def test_2_bit_products_are_fused_until_the_crossover_in_a_bounded_workspace():
    def kernel(m, k, n):
        tensors = {"x": ([m, k], "float16"), "zipped_weight": ([k // 64 * 10, n], "int16")}
        tensors |= {"super_scale": ([n], "float16"), "quant_method": "weight_only_int2.5"}
        return kernel_for("wintx_linear", gpu=H100, **tensors)

    assert kernel(16, 8192, 7168).name == "fused, direct, 16 tokens, 64 wide"
    assert kernel(1024, 8192, 7168).name.startswith("fused, wgmma")
    assert kernel(20000, 8192, 7168).name == kernel(1, 64, 8).name == "dequantize, cuBLASLt"
    for m in (1, 100, 1500, 2048, 100_000):
        assert (
            max(
                kernel(m, k, n).workspace_bytes
                for k in (64, 8192, 65536)
                for n in (67, 7168, 200_000)
            )
            < 64 * MIB
        )


def test_linear_gradients_are_fused_where_that_wins():
    def kernel(k, n, dtype="bfloat16", gpu=H100, m=65536):
        shapes = {"input": [m, k], "weight": [k, n], "bias": [n], "out_grad": [m, n]}
        return kernel_for(
            "linear_v2_grad", gpu=gpu, **{name: (s, dtype) for name, s in shapes.items()}
        ).name

    assert kernel(64, 64) == kernel(256, 256) == "one pass, wgmma"
    fused = [(768, 3072, 65536), (760, 1144, 65536), (1024, 1024, 9915), (1024, 4096, 4096)]
    fused += [(1280, 3840, 5546), (6400, 1600, 4096)]  # Their last wave is partly empty.
    for k, n, m in fused:
        assert kernel(k, n, m=m).startswith("cuBLASLt, weight and bias in one pass")
    assert kernel(1024, 1024, m=512) == "cuBLASLt with a bias epilogue"
    assert kernel(6400, 1608, m=4096) == "cuBLASLt, column sum"
    others = [kernel(264, 256), kernel(64, 60), kernel(64, 64, "float32"), kernel(64, 64, gpu=A100)]
    assert all(name.startswith("cuBLASLt") for name in others)


def test_bad_questions():
    with pytest.raises(ValueError, match="op is 'conv'"):
        kernel_for("conv")
    with pytest.raises(TypeError, match="no argument 'y'"):
        kernel_for("layer_norm", y=([2, 2], "float32"))
    with pytest.raises(ValueError, match="x is None"):
        kernel_for("layer_norm")
