# GRPO on the four verifiers, from bio-small-sft.yaml's adapter, sized for minutes on a CPU.
sft_model_path: runs/bio-sft
dataset_path: runs/questions/train.jsonl
output_dir: runs/bio-grpo
use_multi_reward: true

num_generations: 8
batch_size: 16
max_steps: 10
max_completion_length: 40
beta: 0.02
learning_rate: 1e-4
lora_r: 8
lora_alpha: 16
