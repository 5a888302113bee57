# GRPO on the verifiers, from bio-table-sft.yaml's adapter, sized for minutes on a CPU.
sft_model_path: runs/table/sft
dataset_path: runs/table/questions/train.jsonl
output_dir: runs/table/grpo
use_multi_reward: true

num_generations: 4
batch_size: 32  # with fewer prompts a step, the policy stops saying "disagree"
gradient_accumulation_steps: 1
max_steps: 30
max_completion_length: 96
scale_rewards: none  # a slip in copying should not weigh as much as a wrong answer
learning_rate: 1e-4
warmup_steps: 2
lr_scheduler_type: constant_with_warmup
lora_r: 16
lora_alpha: 32
log_completions: false
