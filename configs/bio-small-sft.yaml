# Teaches SmolLM2 the answer format of the biology questions. See "Recipe" in docs/biology.md.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: runs/questions/sft.jsonl
output_dir: runs/bio-sft
prompt_template: "### Instruction:\n{prompt}\n\n### Response:\n"

batch_size: 4
max_steps: 24
learning_rate: 1e-3
lora_r: 8
lora_alpha: 16
logging_steps: 4
