# Stage 3 of 3: GRPO from the DPO adapter, on one 48 GB GPU. See docs/methods.md.
#   minirlhf grpo configs/mistral-7b-grpo.yaml --dataset FILE
model_name: mistralai/Mistral-7B-v0.3
sft_model_path: runs/mistral-7b-dpo  # runs/mistral-7b-sft skips DPO
use_4bit: true
dataset_path: data/grpo.jsonl
test_size: 0.1
output_dir: runs/mistral-7b-grpo

reward_funcs: [final_number]  # against each row's `answer`; docs/rewards.md has the others

num_generations: 8  # a step takes 8 prompts, so 64 completions are sampled together
max_prompt_length: 512
max_completion_length: 1024

lora_r: 32
lora_alpha: 64

num_epochs: 1
# learning_rate is left to its rule, which gives 6e-6 here.

save_steps: 100
