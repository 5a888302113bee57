# GRPO on the verifiers, from bio-table-sft.yaml's adapter, sized for minutes on a CPU.
sft_model_path: runs/table/sft
dataset_path: runs/table/questions/train.jsonl
output_dir: runs/table/grpo
use_multi_reward: true

max_steps: 12
max_completion_length: 96
