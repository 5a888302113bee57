"""Sampling 16 completions of one prompt, against transformers.generate and llama.cpp's batched benchmark.

Every side computes the prompt and the same number of new tokens, with no adapter. llama.cpp does not
sample, which is to its advantage. It runs in our dtype, and beside fp32 also in fp16: there its weights
are as small as ours, but it rounds activations and the cache too.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import harness
from benchmarks.harness import Job, Result

ROWS, PROMPT, ROUNDS = 16, 96, 3
LLAMA_NAMES = {
    "model.layers.": "blk.",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


def ours(job: Job) -> Result:
    from benchmarks.loaded import load, seconds
    from minirlhf.sampling.scheduler import complete
    from minirlhf.sampling.settings import Sampling

    runtime, source = load(job["model"], PROMPT, job["tokens"], ROWS, **job["ours"])

    def sample(tokens: int) -> None:
        sampling = Sampling(source.tokenizer, ROWS, tokens)  # with no EOS
        complete(runtime.model, [], [list(range(100, 100 + PROMPT))], [0], sampling, runtime.plan)

    sample(2)
    cost = median(seconds(lambda: sample(job["tokens"])) for _ in range(ROUNDS))
    return {"cost": cost, "dtype": str(runtime.model.dtype).removeprefix("torch.")}


def peer(job: Job) -> Result:
    import torch

    from benchmarks.loaded import seconds
    from benchmarks.peer import load_model

    model = load_model(job)

    def sample(prompt: int, tokens: int) -> None:
        ids = torch.arange(100, 100 + prompt, device=model.device)[None]
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(ids, do_sample=True, top_k=0, top_p=1.0, num_return_sequences=ROWS, **lengths)

    sample(2, 2)
    rounds = range(job.get("rounds", ROUNDS))
    return {"cost": median(seconds(lambda: sample(job.get("prompt", PROMPT), job["tokens"])) for _ in rounds)}


def write_gguf(model: str, path: Path, dtype: str) -> None:
    """Enough of a conversion to time it: no vocabulary, and RoPE's pairs are left in our order."""
    import gguf
    import torch

    from minirlhf.data.hub import model_folder
    from minirlhf.model.weights import Weights
    from minirlhf.plan.architecture import read_architecture

    shape = read_architecture(folder := model_folder(model))
    weights, writer = Weights(folder, shape), gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocab)
    writer.add_context_length(shape.max_positions)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    for name in shape.tensors():
        tensor = weights[name]
        for old, new in LLAMA_NAMES.items():
            name = name.replace(old, new)
        if dtype == "float32" or tensor.dim() == 1:
            writer.add_tensor(name, tensor.float().numpy())
        elif dtype == "float16":
            writer.add_tensor(name, tensor.half().numpy())
        else:
            bits = tensor.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(program: str, job: Job, dtype: str) -> float:
    """The best of flash attention on and off."""
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(job["model"], path := Path(folder, "model.gguf"), dtype)
        cache = "f32" if dtype == "float32" else "f16"
        command = f"-npp {PROMPT} -ntg {job['tokens']} -npl {','.join([str(ROWS)] * ROUNDS)} "
        command += f"-pps -kvu -ngl 999 -t {len(os.sched_getaffinity(0))} "
        command += f"-c {PROMPT + ROWS * job['tokens'] + 256} -ctk {cache} -ctv {cache} --output-format jsonl"
        outputs = [
            subprocess.run(
                [program, "-m", path, "-fa", flash, *command.split()], capture_output=True, text=True
            )
            for flash in ("on", "off")
        ]
    times = [
        [json.loads(line)["t"] for line in output.stdout.splitlines() if line.startswith("{")]
        for output in outputs
    ]
    if not any(times):
        raise SystemExit(f"{program} failed:\n{outputs[0].stderr[-2000:]}")
    return min(map(median, filter(None, times)))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--llama-cpp", default=shutil.which("llama-batched-bench"), metavar="PROGRAM")
    options = parser.parse_args()
    job = {"model": options.model, "tokens": options.tokens}
    mine = harness.must_measure("benchmarks.sampling:ours", {**job, "ours": harness.overrides(options)})
    sides = {f"ours, {mine['dtype']}": mine["cost"]}
    if options.llama_cpp:
        for dtype in dict.fromkeys([mine["dtype"], "float16", "float32"]):  # a build may be slow in ours
            sides[f"llama.cpp, {dtype}"] = llama_cpp(options.llama_cpp, job, dtype)
    if options.only != "ours":
        choices, trial = (
            {"dtype": harness.dtypes(), "attention": ["sdpa", "eager"]},
            {"prompt": 8, "tokens": 8, "rounds": 1},
        )
        name = f"sampling | {options.model}"
        best = harness.tuned(name, "benchmarks.sampling:peer", choices, job | trial, options.tune)
        theirs = harness.must_measure("benchmarks.sampling:peer", {**job, "peer": best})
        sides[f"transformers.generate, {', '.join(best.values())}"] = theirs["cost"]
    print(f"{options.model} on {harness.machine()}: {ROWS} x {options.tokens} tokens after {PROMPT}\n")
    rows = [[name, f"{cost:.1f}", f"{cost / mine['cost']:.1f}x"] for name, cost in sides.items()]
    print(harness.table(["Side", "Seconds", "Our speed-up"], rows))


if __name__ == "__main__":
    main()
