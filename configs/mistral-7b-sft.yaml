# Stage 1 of 3: QLoRA fine-tuning of Mistral-7B-v0.3 on one 48 GB GPU. See docs/methods.md.
#   minirlhf sft configs/mistral-7b-sft.yaml --dataset FILE
model_name: mistralai/Mistral-7B-v0.3
use_4bit: true
dataset_path: data/sft.jsonl
test_size: 0.1
output_dir: runs/mistral-7b-sft

# Wraps every text prompt. The adapter records it, and later stages inherit it.
prompt_template: "### Instruction:\n{prompt}\n\n### Response:\n"
max_length: 1024  # a longer row is left out and reported

lora_r: 64
lora_alpha: 128
lora_dropout: 0.05

batch_size: 16  # rows a step; the memory plan cuts them into micro-batches
num_epochs: 3
learning_rate: 1.0e-4
warmup_ratio: 0.1
weight_decay: 0.01

eval_steps: 50
save_steps: 50
