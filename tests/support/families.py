"""The cases of paddle_ext.check.families that drive the tests that hold for all ops."""

import itertools

from hypothesis import strategies as st

from paddle_ext.check import families
from paddle_ext.check.families import (
    Experts,
    Fp8Grad,
    FusedNorm,
    GatedMlp,
    GroupedExperts,
    HeadLoss,
    LayerNorm,
    Linear,
    Lora,
    Packing,
    PaddedLayer,
    ParamGradAdd,
    Permute,
    RankAttention,
    Routing,
    Siblings,
    Unzip,
    WeightOnly,
    WeightOnlyExperts,
    WintxLinear,
    ZeroPoint,
    Zip,
)
from support import HALVES

FEW_SMS = 4
"""The variants are planned for so few SMs, which lets small cases reach large ones' kernels."""


TILE_ROWS = (15, 31, 50, 90, 120, 140, 156, 170, 190, 200, 220, 250)
"""A ragged number of rows for each of Hopper's tiles."""

# (rows, k, n) for the direct tiles, for stream-K, for a cluster, and for the narrow tiles.
FEW_ROWS_AND_SPLITS = [(3, 448, 80), (8, 2112, 48), (7, 1344, 656), (5, 448, 1040)]
FEW_ROWS_AND_SPLITS += [(9, 3136, 48), (11, 3136, 400), (120, 3136, 240), (120, 192, 3152)]
FEW_ROWS_AND_SPLITS += [(13, 448, 80), (16, 1344, 656), (12, 4160, 48)]
FEW_ROWS_AND_SPLITS += [(190, 512, 656), (190, 640, 528)]  # With whole steps, 192 tokens win.
FEW_ROWS_AND_SPLITS += [(31, 704, 80), (50, 128, 720), (90, 704, 80), (90, 128, 720)]

# (rows, k, n) for each tile of the linear layer's parameter gradients, for a cluster, and for a
# last wave that is split.
PARAM_TILES = [(1031, 264, 56), (1031, 264, 120), (1031, 136, 264), (1031, 136, 504)]
PARAM_TILES += [(2600, 264, 184), (1031, 136, 264), (1031, 264, 264), (1031, 392, 248)]
PARAM_TILES += [(2600, 136, 504)]


def _variants():
    """Small cases with ragged edges, which between them launch each of the GPU kernels."""
    yield Linear(rows=531, k=248, n=200, dtype="bfloat16", transposed=True)
    for index, (rows, k, n) in enumerate(PARAM_TILES):
        yield Linear(rows=rows, k=k, n=n, dtype=HALVES[index % 2], transposed=index >= 5)
    yield Linear(rows=16400, k=512, n=64, dtype="bfloat16")  # A sum in two runs.
    yield Linear(rows=41, k=264, n=24)
    yield Linear(rows=1031, k=19, n=33, dtype="float32")
    yield Linear(rows=1031, k=8, n=40, dtype="float64", wanted=("bias",))
    yield Linear(bias="scalar")

    yield ParamGradAdd(rows=1031, k=7, n=33, dtype="bfloat16")

    yield Routing(rows=531, width=13, experts=70, dtype="bfloat16", normalize=True)

    yield Experts(rows=7, experts=9, hidden=192, low_latency=True)
    yield Experts(rows=30, experts=9, hidden=320, inner=192, dtype="bfloat16")
    for index, rows in enumerate([45, 90, 210, 290, 430]):
        yield Experts(rows=rows, hidden=192, inner=320, dtype=HALVES[index % 2])

    yield LayerNorm(rows=301, width=13, dtype="float32")
    yield LayerNorm(rows=67, width=43)
    yield LayerNorm(rows=21, width=1133, dtype="bfloat16", wide_parameters=True)
    yield LayerNorm(rows=301, width=264, dtype="bfloat16")
    yield LayerNorm(rows=19, width=1160, dtype="bfloat16", wide_parameters=True)
    yield LayerNorm(rows=701, width=776, wanted=("x",))
    yield LayerNorm(rows=3, width=16391)
    yield LayerNorm(rows=3, width=8200, dtype="float64")
    yield LayerNorm(rows=19, width=267, variant="generic")
    yield LayerNorm(rows=3, width=16392, dtype="float32", variant="generic")

    yield FusedNorm(centered=False, dtype="bfloat16")
    yield FusedNorm(width=77, autograd=True)
    yield FusedNorm(rows=19, width=264, autograd=True)
    yield FusedNorm(rows=301, width=264, autograd=True)
    yield FusedNorm(centered=False, has_residual=False, dtype="float32", autograd=True)
    yield FusedNorm(rows=3, width=16391, centered=False, autograd=True)
    yield FusedNorm(rows=19, width=267, variant="generic", autograd=True)

    yield RankAttention(d=7, c=13, dtype="float64", pages=None, max_size=100)
    yield RankAttention(rows=331, d=127, c=125, max_rank=2, with_helpers=False)
    yield RankAttention(rows=331, d=124, c=68, max_rank=2, tf32=True)
    yield RankAttention(rows=700, d=90, c=158, max_rank=2)
    yield RankAttention(rows=700, d=157, c=62, max_rank=2)
    yield RankAttention(rows=500, d=61, c=93, max_rank=2)
    yield RankAttention(rows=1700, d=13, c=124, max_rank=1)
    yield RankAttention(rows=331, pages=None, hot_rows=True)

    int4 = {"weight_dtype": "int4", "dtype": "bfloat16"}
    layouts = [{"group_size": 128}, int4, {"group_size": 64}, {"group_size": 128, **int4}, {}]
    layouts += [{"group_size": 32, **int4}, {"group_size": 32}]
    for rows, options in zip([*TILE_ROWS, 261], itertools.cycle(layouts)):
        yield WeightOnly(rows=rows, k=1344, n=656, **options)
    for (rows, k, n), options in zip(
        FEW_ROWS_AND_SPLITS, itertools.cycle(layouts[:2] + layouts[-2:])
    ):
        yield WeightOnly(rows=rows, k=k, n=n, **options)

    shifted = [{"group_size": 64}, {"dtype": "bfloat16", "group_size": 128}, {"dtype": "bfloat16"}]
    shifted += [{"group_size": 32, "dtype": "bfloat16"}, {"group_size": 32, "weight_dtype": "int8"}]
    shapes = [(rows, 448, 656) for rows in [*TILE_ROWS, 261]] + FEW_ROWS_AND_SPLITS
    for (rows, k, n), options in zip(shapes, itertools.cycle(shifted)):
        yield ZeroPoint(rows=rows, k=k, n=n, **options)
    for (rows, n), options in itertools.product(
        [(3, 80), (5, 1040), (40, 80), (250, 144)], shifted[:2]
    ):
        yield ZeroPoint(rows=rows, n=n, weight_dtype="int8", **options)

    yield Permute(rows=19, dtype="bfloat16", autograd=True)
    yield Permute(axis=0, dtype="float64", inverse=True, autograd=True)

    yield Fp8Grad(k=128, n=48, group_size=64, **int4)
    yield Fp8Grad(rows=2100, k=2112, n=400, group_size=32)
    yield Fp8Grad(rows=2100, k=2112, n=400, **int4)

    yield Lora(rows=131, k=1100, n=530, dtype="bfloat16", autograd=True)
    yield Lora(rows=77, k=520, n=72, rank=16, algo=None, dropout=0.25, autograd=True)
    yield Lora(
        rows=41, k=99, n=23, rank=20, algo=None, dtype="float64", dropout=0.25, autograd=True
    )
    yield Lora(rows=3, k=3136, rank=40, algo="weight_only_int2", dtype="float32", autograd=True)
    yield Lora(rows=67, k=300, n=150, dtype="bfloat16", zero_point=True, autograd=True)
    yield Lora(rows=3, algo="weight_only_int8", zero_point=True, autograd=True)
    yield Lora(rows=40, dtype="bfloat16", half="float16", autograd=True)
    yield Lora(rows=300, k=192, n=144, algo="weight_only_int8", adapter_dtype="float16")

    for rank, dropout in [(24, 0), (48, 0.25), (64, 0), (64, 0.25), (72, 0)]:
        yield Lora(rows=70, k=576, n=528, rank=rank, dropout=float(dropout), autograd=True)

    grads = {"autograd": True}
    yield Siblings(rows=131, k=576, n=544, rank=16, **grads)
    yield Siblings(rows=41, k=99, n=23, kind="transposed", dtype="float64", dropout=0.25, **grads)
    yield Siblings(rows=250, k=192, n=96, rank=24, kind="int8", dropout=0.25, **grads)
    yield Siblings(rows=9, k=128, n=3136, rank=0, kind="zero_point", **grads)
    yield Siblings(rows=120, k=128, n=3136, count=2, adapter_dtype="float16", **grads)
    yield Siblings(rows=300, k=128, n=64, kind="act_order", dtype="bfloat16", count=2, **grads)
    yield Siblings(rows=33, k=64, n=48, kind="int2", dtype="float32", **grads)

    yield GatedMlp(rows=70, k=128, inner=576, n=72, rank=16, **grads)
    yield GatedMlp(rows=41, k=99, inner=21, kind="float", dtype="float64", joined=True, **grads)
    yield GatedMlp(rows=37, inner=576, joined=True, dropout=0.25, dtype="bfloat16", **grads)
    yield GatedMlp(rows=37, inner=136, kind="float", activation="gelu_tanh", **grads)
    yield GatedMlp(rows=19, inner=128, rank=40, kind="int2.5", **grads)
    yield GatedMlp(rows=19, inner=77, rank=0, kind="int8", dtype="float32", **grads)
    for rank in (24, 64):
        yield GatedMlp(rows=19, inner=64, rank=rank, kind="transposed")
    kinds = itertools.cycle(["int4", "int8", "zero_point", "int2", "act_order"])
    for index, rows in enumerate([3, 13, 31, 5, 250, 120]):  # The activation in each mainloop.
        k, is_joined = 3136 if rows == 120 else 192, index % 2 == 0
        yield GatedMlp(rows=rows, k=k, inner=192, joined=is_joined, kind=next(kinds))
    yield GatedMlp(rows=5, k=192, inner=192, joined=True, kind="int2.5", activation="gelu_tanh")

    kinds = itertools.cycle(
        [
            {"group_size": 32, "zero_point": True, "dtype": "bfloat16"},
            {"kind": "interleaved"},
            {"kind": "int8", "group_size": 128, "zero_point": True},
            {"kind": "int2", "dtype": "bfloat16"},
            {"kind": "int8", "group_size": 64, "half": "float16", "dtype": "bfloat16"},
        ]
    )
    for rows in (14, 30, 60, 120, 170, 250, 290):  # Hopper's tiles, and several bands.
        yield GroupedExperts(rows=rows, hidden=192, inner=192, rank=16, **next(kinds), **grads)
    yield GroupedExperts(rows=300, hidden=576, inner=576, busiest=1.0, dropout=0.25, **grads)
    yield GroupedExperts(rows=200, kind="interleaved", busiest=0.5, dtype="bfloat16", **grads)
    yield GroupedExperts(rows=5, experts=40, rank=0, activation="gelu_tanh", **grads)
    yield GroupedExperts(rank=72, dropout=0.25, dtype="float32", id_dtype="int32", **grads)
    yield GroupedExperts(rank=24, adapted=("down_",), **grads)
    yield GroupedExperts(rank=48, adapted=("up_gate_",), **grads)

    yield HeadLoss(rows=150, n=1000, kind="transposed", chunk_rows=64, ignores=True, **grads)
    yield HeadLoss(rows=41, k=19, n=77, kind="float", dtype="float64", reduction="none", **grads)
    yield HeadLoss(rows=37, k=128, n=528, dtype="bfloat16", chunk_rows=8, dropout=0.25, **grads)
    yield HeadLoss(rows=1100, k=24, n=33, kind="float", rank=0, ignores=True, only_x=True, **grads)
    yield HeadLoss(rows=3, k=8, n=120_008, kind="transposed", dtype="bfloat16", rank=0, **grads)
    yield HeadLoss(rows=20, dtype="float32", reduction="none", only_x=True, ignores=True, **grads)
    yield HeadLoss(reduction="sum", label_dtype="int32", kind="int8", chunk_rows=8)

    yield Packing(algo="weight_only_int4", group_size=128, through_arch70=True)

    yield Unzip(n=13)
    yield Unzip(n=264, method="weight_only_int2.5", dtype="bfloat16")
    yield Unzip(n=13, method="weight_only_int2.5")

    yield Zip(method="weight_only_int2", weighted=True, dtype="bfloat16")
    yield Zip(method="weight_only_int2", k=1088, n=5)  # Enough groups for estimates.

    yield WintxLinear(n=77, method="weight_only_int2.5")
    for method, dtypes in [("weight_only_int2", HALVES), ("weight_only_int2.5", HALVES[::-1])]:
        for index, rows in enumerate([5, 15, 31, 50, 120, 156, 250]):
            yield WintxLinear(rows=rows, k=448, n=976, method=method, dtype=dtypes[index % 2])
    yield WintxLinear(rows=3, k=3136, n=48)  # Deep, in the narrower direct tile.
    yield WintxLinear(rows=11, k=320, n=80, method="weight_only_int2.5", dtype="bfloat16")
    yield WintxLinear(rows=19, k=3136, n=48)  # Split along the depth.

    for algo, dtypes in [("weight_only_int4", HALVES), ("weight_only_int8", HALVES[::-1])]:
        yield WeightOnlyExperts(rows=7, experts=9, hidden=192, algo=algo, low_latency=True)
        yield WeightOnlyExperts(
            rows=9, experts=9, hidden=192, inner=320, algo=algo, dtype=dtypes[1]
        )
        for index, rows in enumerate([45, 90, 210, 290, 430]):
            yield WeightOnlyExperts(
                rows=rows, hidden=192, inner=320, algo=algo, dtype=dtypes[index % 2]
            )

    yield PaddedLayer(k=72, n=24, dtype="float16", half="bfloat16", algo="weight_only_int4")
    yield PaddedLayer(rows=3, k=128, n=32, dtype="bfloat16", algo="weight_only_int4")
    yield PaddedLayer(k=128, n=32, dtype="float64", algo="weight_only_int2", bias_dtype=None)
    yield PaddedLayer(algo="weight_only_int2.5", bias_dtype="bfloat16", autograd=True)


def _large():
    """(case, size, length, arch): with `size` grown to `length`, a tensor passes 2^32 elements."""
    yield Linear(rows=32, k=256, n=256), "rows", 2**24 + 32, 90
    yield Linear(rows=32, k=768, n=768), "rows", 2**32 // 768 + 32, 90
    yield Linear(rows=32, k=264, n=4096), "rows", 2**20 + 32, 80
    yield Linear(rows=32, k=16, n=4096, wanted=("bias",)), "rows", 2**20 + 32, 90

    yield ParamGradAdd(rows=32, k=8, n=4096), "rows", 2**20 + 32, 90

    yield Routing(rows=6, width=4096, experts=1, top_k=1), "rows", 2**20 + 6, 90

    for arch in (80, 90):
        yield Experts(rows=10, hidden=4096), "rows", 2**20 + 10, arch  # Fewer would not be rounded.

    yield LayerNorm(rows=6, width=4096), "rows", 2**20 + 6, 90
    yield LayerNorm(rows=6, width=4099, variant="generic"), "rows", 2**20 + 6, 90
    yield LayerNorm(rows=6, width=32771), "rows", 2**17 + 6, 90

    yield LayerNorm(rows=6, width=4096, wanted=("x",)), "rows", 2**20 + 6, 90

    yield FusedNorm(rows=6, width=4096), "rows", 2**20 + 6, 90

    one = {"rows": 8, "max_rank": 1, "pages": None}
    for tf32 in (False, True):
        yield RankAttention(d=8, c=4096, tf32=tf32, **one), "rows", 2**20 + 8, 90
    yield RankAttention(d=4096, c=8, **one), "rows", 2**20 + 8, 90
    for c, arch in [(8, 80), (96, 90), (128, 90)]:
        yield RankAttention(d=4096, c=c, **one), "rows", 2**20 + 8, arch

    for rows, arch in [*((m, 90) for m in (6, *TILE_ROWS)), *((m, 80) for m in (17, 50, 90, 120))]:
        yield WeightOnly(rows=rows, k=4096, n=32), "n", 2**20 + 32, arch
    yield WeightOnly(rows=1030, k=4096, n=32), "n", 2**20 + 32, 80
    yield WeightOnly(rows=6, k=4096, n=6160), "rows", 2**20 + 6, 90

    for rows, arch in [(6, 90), (50, 90), (16, 80), (1030, 80)]:
        yield ZeroPoint(rows=rows, k=4096, n=32, dequantizes=False), "n", 2**21 + 32, arch

    yield Permute(rows=6, width=4096), "rows", 2**20 + 6, 90

    yield Packing(k=256, n=4096, group_size=128, through_arch70=True), "k", 2**20 + 256, 90

    for method in ("weight_only_int2", "weight_only_int2.5"):
        for n in (1024, 1027):
            yield Unzip(k=1024, n=n, method=method), "batch", 2**12 + 2, 90

    yield Zip(k=128, n=4096), "k", 2**20 + 128, 90

    for rows, bits, arch in [(6, "2", 90), (12, "2.5", 90), (20, "2", 90), (6, "2.5", 80)]:
        case = WintxLinear(rows=rows, k=256, n=4240, method=f"weight_only_int{bits}")
        yield case, "k", 2**23 + 256, arch
    yield WintxLinear(rows=6, k=256, n=2064), "k", 2**23 + 256, 90
    yield WintxLinear(rows=18, k=4096, n=48), "rows", 2**20 + 18, 90

    yield Fp8Grad(rows=6, k=64, n=4096), "rows", 2**20 + 6, 90
    yield Fp8Grad(rows=4096, k=2112, n=4096, weight_dtype="int4"), "rows", 2**20 + 4096, 90

    for rank, algo in [(8, "weight_only_int4"), (20, None)]:
        yield Lora(rows=18, k=4096, rank=rank, algo=algo), "rows", 2**20 + 18, 90

    yield Siblings(rows=18, k=4096), "rows", 2**20 + 18, 90
    yield GatedMlp(rows=18, k=4096, inner=4096, kind="float"), "rows", 2**20 + 18, 90
    yield GroupedExperts(rows=18, hidden=4096, top_k=1), "rows", 2**20 + 18, 90
    yield HeadLoss(rows=18, k=4096, reduction="none"), "rows", 2**20 + 18, 90

    for algo, arch in [("weight_only_int4", 90), ("weight_only_int8", 80)]:
        yield WeightOnlyExperts(rows=6, hidden=4096, algo=algo), "rows", 2**20 + 6, arch

    for k in (4100, 4104):
        yield PaddedLayer(rows=18, k=k, dtype="bfloat16"), "rows", 2**20 + 18, 90


def of_kind(kind, cases):
    return [case for case in cases if type(case) is kind]


FAMILIES = [getattr(families, name) for name in families.__all__ if name != "Family"]
TYPICAL = [kind() for kind in FAMILIES]
VARIANTS = [case for kind in FAMILIES for case in (kind(), *of_kind(kind, _variants()))]
LARGE = {kind: [entry for entry in _large() if type(entry[0]) is kind] for kind in FAMILIES}


def strategy_for(field):
    """An option's values; or sizes, which are often whole vectors or next to a power of two."""
    if field["kind"] != "size":
        return st.sampled_from(field["values"])
    most, step = field["most"], field["step"]
    edges = [2**power + offset for power in range(most.bit_length()) for offset in (-1, 0, 1)]
    steps = st.integers(0, most // step) | st.sampled_from([e for e in edges if e * step <= most])
    draw = steps.map(lambda count: count * step)
    if step == 1 and most > 8:
        draw |= st.integers(1, most // 8).map(lambda count: count * 8)
    return draw
