"""The same step in PyTorch: `python -m step.in_pytorch floor|Unsloth|Liger|PEFT`.

The three libraries have NF4 weights from bitsandbytes, and PEFT and Liger have bf16 adapters, which
is their fastest setting.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import sys
from typing import Any

import torch

from step import plan
from step.plan import HEAD_WIDTH, Model, Run

BF16 = torch.bfloat16
TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=BF16)


class Floor:
    """The frozen weights' dense GEMMs in both directions, and attention, with nothing between."""

    def setup(self) -> str:
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"

    def load(self, sizes: list[Any], folder: str) -> None:
        self.model = Model(*sizes)

    def save(self, sizes: list[Any], folder: str) -> None:
        """Writes a checkpoint with random weights, for the libraries."""
        import tokenizers
        import transformers

        model = Model(*sizes)
        experts = {"moe_num_experts": model.experts, "moe_k": model.top_k}
        experts |= {"moe_intermediate_size": model.expert_inner, "tie_word_embeddings": False}
        config = transformers.AutoConfig.for_model(
            model.family,
            vocab_size=model.vocabulary,
            hidden_size=model.width,
            intermediate_size=model.inner,
            num_hidden_layers=model.layers,
            num_attention_heads=model.heads,
            num_key_value_heads=model.kv_heads,
            max_position_embeddings=32768,
            **(experts if model.experts else {}),
        )
        with torch.device("cuda"):
            transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).save_pretrained(
                folder
            )
        special = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")}
        words = {word: index for index, word in enumerate(special.values())}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
            folder
        )
        torch.cuda.empty_cache()

    def _time(self, run: Run) -> float:
        model, tokens = self.model, run.batch * run.length
        width, inner, qkv = (
            model.width,
            model.inner,
            (model.heads + 2 * model.kv_heads) * HEAD_WIDTH,
        )
        sizes = [(width, qkv), (width, width), (width, 2 * inner), (inner, width)]
        *block, head = (
            (_normal(tokens, k), _normal(k, n) / 50, _normal(tokens, n))
            for k, n in [*sizes, (width, model.vocabulary)]
        )
        counts = (model.heads, model.kv_heads, model.kv_heads)
        qkv_heads = [_normal(run.batch, n, run.length, HEAD_WIDTH).requires_grad_() for n in counts]
        attend = torch.nn.functional.scaled_dot_product_attention

        def step() -> None:
            for x, weight, dy in [*block * model.layers, head]:
                torch.mm(x, weight), torch.mm(dy, weight.T)
            for _ in range(model.layers):
                out = attend(*qkv_heads, is_causal=True, enable_gqa=True)
                torch.autograd.grad(out, qkv_heads, qkv_heads[0])

        return plan.median_ms(step, torch.cuda.synchronize)

    def measure(self, *run: Any) -> tuple[float, int]:
        ms = self._time(Run(*run))
        torch.cuda.empty_cache()
        return ms, 0


class Library:
    def __init__(self, name: str) -> None:
        self.name = name
        package = {"Unsloth": "unsloth", "Liger": "liger_kernel.transformers", "PEFT": "peft"}[name]
        self.module: Any = importlib.import_module(package)  # Unsloth must precede transformers.

    def setup(self) -> str:
        package = self.module.__name__.partition(".")[0]
        return f"{self.name} {importlib.metadata.version(package)}"

    def _with_unsloth(self, folder: str) -> Any:
        loader, longest = self.module.FastLanguageModel, max(run.length for run in plan.RUNS)
        model, _ = loader.from_pretrained(folder, longest, dtype=BF16, load_in_4bit=True)
        options = {"lora_alpha": plan.ALPHA, "use_gradient_checkpointing": True}
        return loader.get_peft_model(model, r=self.sizes.rank, target_modules=TARGETS, **options)

    def _with_peft(self, folder: str) -> Any:
        import peft
        import transformers

        if self.name == "Liger":
            getattr(self.module, f"apply_liger_kernel_to_{self.sizes.family}")()
        four_bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=BF16
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=BF16, device_map="cuda", quantization_config=four_bits
        )
        model.enable_input_require_grads()
        config = peft.LoraConfig(r=plan.RANK, lora_alpha=plan.ALPHA, target_modules=TARGETS)
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)

    def load(self, sizes: list[Any], folder: str) -> None:
        self.sizes = Model(*sizes)
        self.model = (self._with_unsloth if self.name == "Unsloth" else self._with_peft)(folder)
        self.trained = trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, plan.LEARNING_RATE)
        self.measure(*plan.RUNS[0])

    def trained_values(self) -> int:
        return sum(parameter.numel() for parameter in self.trained)

    def measure(self, *given: Any) -> tuple[float, int] | None:
        """Milliseconds, and the peak in bytes; or None if the GPU has too little memory."""
        run, model, is_unsloth = Run(*given), self.model, self.name == "Unsloth"
        ids = torch.randint(4, self.sizes.vocabulary, (run.batch, run.length), device="cuda")
        if is_unsloth:
            self.module.FastLanguageModel.for_training(
                model, use_gradient_checkpointing=run.recomputes
            )
        if run.recomputes:
            model.gradient_checkpointing_enable()
        else:
            model.gradient_checkpointing_disable()
        model.train()
        torch.cuda.reset_peak_memory_stats()

        def step() -> None:
            with torch.autocast("cuda", BF16, enabled=is_unsloth):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()

        def update() -> None:
            self.optimizer.step()
            self.optimizer.zero_grad()

        try:
            result = (
                plan.median_ms(step, torch.cuda.synchronize, update),
                torch.cuda.max_memory_allocated(),
            )
        except torch.OutOfMemoryError:
            result = None
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()
        return result


if __name__ == "__main__":
    plan.serve(Floor() if sys.argv[1] == "floor" else Library(sys.argv[1]))
