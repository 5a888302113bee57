# GRPO on the verifiers, from bio-tool-sft.yaml's adapter.
sft_model_path: runs/tool/sft
dataset_path: runs/tool/questions/train.jsonl
output_dir: runs/tool/grpo
use_multi_reward: true

num_generations: 4
batch_size: 32
max_steps: 100
max_completion_length: 240  # of all turns, with the tool's result
micro_batch_tokens: 2048  # holds whole groups, so the call and the result that their rows share are computed once
scale_rewards: none  # a slip in copying should not weigh as much as a wrong answer
learning_rate: 1.5e-4
warmup_steps: 2
lr_scheduler_type: constant_with_warmup
lora_r: 16
lora_alpha: 32
log_completions: false
