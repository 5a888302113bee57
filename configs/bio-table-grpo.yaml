# GRPO on the verifiers, from bio-table-sft.yaml's adapter, sized for minutes on a CPU.
sft_model_path: runs/table/sft
dataset_path: runs/table/questions/train.jsonl
output_dir: runs/table/grpo
use_multi_reward: true

num_generations: 4
batch_size: 32
max_steps: 6
max_completion_length: 96
scale_rewards: none  # a slip in copying should not weigh as much as a wrong answer
learning_rate: 2e-4
lr_scheduler_type: cosine
