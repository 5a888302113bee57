# Stage 2 of 3: DPO from the SFT adapter, on one 48 GB GPU. See docs/methods.md.
#   minirlhf dpo configs/mistral-7b-dpo.yaml --dataset FILE
model_name: mistralai/Mistral-7B-v0.3
sft_model_path: runs/mistral-7b-sft  # stays frozen, and is the reference
use_4bit: true
dataset_path: data/dpo.jsonl
test_size: 0.1
output_dir: runs/mistral-7b-dpo

max_prompt_length: 512
max_length: 1024  # the prompt and the longer answer

loss_type: sigmoid
beta: 0.1

lora_r: 16  # saved together with the SFT adapter, as rank 80
lora_alpha: 32

batch_size: 8  # pairs a step
num_epochs: 3
# learning_rate is left to its rule, which gives 1.2e-5 here.
warmup_ratio: 0.1

eval_steps: 25
save_steps: 25
