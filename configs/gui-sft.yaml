# QLoRA fine-tuning of Qwen2.5-VL-7B on recorded GUI episodes. See docs/gui.md.
#   minirlhf sft configs/gui-sft.yaml --parquet FILE [--use-som]
#   minirlhf eval configs/gui-sft.yaml --parquet FILE
model_name: Qwen/Qwen2.5-VL-7B-Instruct
use_4bit: true
episodes_path: data/episodes.parquet
test_size: 0.2  # whole episodes
output_dir: runs/gui-sft

max_pixels: 1003520  # 1,280 tokens; a larger screenshot is shrunk

lora_r: 16
lora_alpha: 32

batch_size: 8  # steps of episodes in an optimizer step
num_epochs: 3
learning_rate: 1.0e-4
warmup_ratio: 0.1

eval_steps: 50
save_steps: 50
