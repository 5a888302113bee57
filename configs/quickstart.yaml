# Teaches a small model to answer with one word: the animal among three nouns.
# `minirlhf quickstart` runs this same file from anywhere.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: configs/quickstart.csv
test_size: 0.25 # 122 prompts that training never sees
output_dir: runs/quickstart

prompt_template: "Question: {prompt}\nAnswer:"
max_completion_length: 3
stop_strings: ["\n"]
reward_funcs: [exact_match] # against the `answer` column

max_steps: 16 # of 8 prompts, with 8 answers each
logging_steps: 2
