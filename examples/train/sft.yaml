# LoRA on quantized weights. Run it from the repository's root:
#     python -m paddle_ext train examples/train/sft.yaml
# Any setting can be overridden after the file's name, as in train_dataset_path=my_chats.jsonl.
# These are PaddleFormers' own settings, and `paddleformers-cli train` takes the same file.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: SFT
compute_type: wint8  # wint4 takes half the memory, and suits models from about 7B up.
fine_tuning: LoRA
lora_rank: 16

# One chat on each line: {"messages": [{"role": "user", "content": ...}, ...]}
train_dataset_path: examples/train/chats.jsonl
train_dataset_type: messages
train_dataset_prob: "1.0"
template_backend: jinja  # The tokenizer's own chat template.
max_seq_len: 2048

do_train: true
num_train_epochs: 3
per_device_train_batch_size: 4
gradient_accumulation_steps: 1
learning_rate: 5.0e-4
warmup_steps: 2
bf16: true
fp16_opt_level: O2
recompute_granularity: full
recompute_method: uniform
recompute_num_layers: 1

output_dir: output
logging_steps: 1
save_steps: 100
save_total_limit: 2
report_to: none
