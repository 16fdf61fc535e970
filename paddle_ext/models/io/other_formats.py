"""Names the quantized formats that we do not read, so that nothing mistakes one for floats."""

from __future__ import annotations

import re

from paddle_ext.checkpoint import Checkpoint

# By a tensor's dtype and name. The first that matches counts. `Checkpoint` itself refuses fp8.
_SIGNS = {
    r".*bitsandbytes__nf4": "bitsandbytes' nf4",
    r".*bitsandbytes__fp4": "bitsandbytes' fp4",
    r".*\.absmax": "bitsandbytes' nf4 or fp4",
    r".*\.SCB": "bitsandbytes' int8",
    r".*\.(weight_scale_2|weight_global_scale)": "NVFP4",
    r"uint8 .*([._]blocks|\.weight_scale)": "MXFP4",
    r".*\.(quant|zipped)_weight": "a format of Paddle's or FastDeploy's",
    r"u?int\d+ .*\.weight": "some other tool's format",
}
NEEDED = "it must hold float weights, or int4 or int8 ones from GPTQ, AWQ or compressed-tensors"


def refuse_other_format(file: Checkpoint) -> None:
    for sign, format in _SIGNS.items():
        for name, spec in file.specs.items():
            if re.fullmatch(sign, f"{spec.dtype} {name}"):
                raise ValueError(
                    f"{file.path} has the {spec.dtype} tensor {name}, so it is already quantized, "
                    f"in {format}, which paddle_ext does not read; {NEEDED}"
                )
