# Stage 3 of 3: GRPO from the DPO adapter, on one 48 GB GPU. See docs/methods.md.
#   minirlhf grpo configs/mistral-7b-grpo.yaml --dataset FILE
model_name: mistralai/Mistral-7B-v0.3
sft_model_path: runs/mistral-7b-dpo  # runs/mistral-7b-sft skips DPO
use_4bit: true
dataset_path: data/grpo.jsonl
test_size: 0.1
output_dir: runs/mistral-7b-grpo

reward_funcs: [final_number]  # against each row's `answer`; docs/rewards.md has the others

num_generations: 16
max_prompt_length: 512
max_completion_length: 1024

# Four groups are sampled together: a decode step reads all the weights however few rows it serves.
# The price is staleness: these 64 completions feed 4 steps x 2 iterations, so the last step learns
# from samples that are 7 updates old. Lower it if much of the loss is clipped; 16 is one group.
generation_batch_size: 64
batch_size: 16  # completions a step
num_iterations: 2

loss_type: dapo
beta: 0.02

lora_r: 32
lora_alpha: 64

num_epochs: 1
learning_rate: 1.0e-6
warmup_ratio: 0.1

save_steps: 100
