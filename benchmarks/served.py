"""Exports a run to GGUF, and compares its prompt ids and greedy tokens in llama.cpp and Ollama with ours.

`llama-server` and `ollama` must be on PATH.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import harness
from minirlhf.config import ExportConfig
from minirlhf.export import export
from minirlhf.policy import Policy
from tests.exporting.servers import AWKWARD, llama_server, ollama_server

QUESTIONS = ["What is 31 + 34?", "Why is the sea salty?", "Write a Python function that adds.", AWKWARD]
TOKENS = 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--dtype", nargs="+", default=["f16", "bf16", "q8_0"])
    options = parser.parse_args()
    policy = Policy.load(options.run, temperature=0, max_completion_length=TOKENS, bf16=False)
    prompts = [policy.encode(question) for question in QUESTIONS]
    ours = [sample.completion_ids for (sample,) in policy.sample(prompts)]
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]

    rows = []
    for dtype in options.dtype:
        with tempfile.TemporaryDirectory() as scratch:
            path = export(
                ExportConfig(sft_model_path=options.run, output_dir=f"{scratch}/x.gguf", dtype=dtype)
            )
            same_ids = same_tokens = same_lengths = same_texts = 0
            with llama_server(path) as post:
                for chat, ids, tokens in zip(chats, prompts, ours):
                    text = post("/apply-template", messages=chat)["prompt"]
                    same_ids += post("/tokenize", content=text, add_special=True)["tokens"] == ids
                    answer = post(
                        "/completion", prompt=text, n_predict=TOKENS, temperature=0, return_tokens=True
                    )
                    same_tokens += answer["tokens"] == tokens
            with ollama_server(Path(scratch)) as (post, create):
                create("x", path)
                greedy = {"temperature": 0, "num_predict": TOKENS, "num_thread": 1, "num_ctx": 512}
                for chat, ids, tokens in zip(chats, prompts, ours):
                    answer = post("/api/chat", model="x", messages=chat, stream=False, options=greedy)
                    same_lengths += answer["prompt_eval_count"] == len(ids)
                    same_texts += (
                        answer["message"]["content"].strip() == format.tokenizer.decode(tokens).strip()
                    )
        counts = (same_ids, same_tokens, same_lengths, same_texts)
        rows.append([dtype, *(f"{count} of {len(QUESTIONS)}" for count in counts)])
    print(f"Our answers have {sum(map(len, ours))} tokens. The same as ours:\n")
    heads = ["dtype", "llama.cpp's prompt ids", "Its tokens", "Ollama's prompt length", "Its text"]
    print(harness.table(heads, rows))


if __name__ == "__main__":
    main()
