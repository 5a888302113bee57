"""Keeps a training run's promises (run.json, checkpoints, STOP, resuming) without torch, in no time.

`~/script.json` steers it: it fails after step `fail_at`, and waits after `hold_at` until `~/go` exists.
"""

import hashlib
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path


def digests(folder, *names):
    return {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}


def write_adapter(folder, step):
    (folder / "adapter_model.safetensors").write_text(f"weights after step {step}")
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "/over/there"}))
    return digests(folder, "adapter_model.safetensors", "adapter_config.json")


def write_checkpoint(output, step):
    part = output / ".checkpoint"
    part.mkdir(parents=True)
    others = ("state.json", "optimizer.safetensors")
    for name in others:
        (part / name).write_text(json.dumps({"policy": {}}))
    manifest = {"format_version": 1, "sha256": write_adapter(part, step) | digests(part, *others)}
    (part / "manifest.json").write_text(json.dumps(manifest))
    shutil.rmtree(output / f"checkpoint-{step - 3}", ignore_errors=True)
    part.rename(output / f"checkpoint-{step}")


def main():
    script = json.loads((Path.home() / "script.json").read_text())
    total = int(re.search(r"max_steps\W+(\d+)", Path(sys.argv[1]).read_text())[1])
    output = Path(sys.argv[2].partition("=")[2] if sys.argv[2:] else "output")
    output.mkdir(exist_ok=True)
    (output / "STOP").unlink(missing_ok=True)
    for name in ("config.yaml", "README.md"):
        (output / name).write_text("as the run writes it")
    start = step = max((int(path.name[11:]) for path in output.glob("checkpoint-*")), default=0)
    token = os.environ.get("HF_TOKEN", "")
    (Path.home() / "token.sha256").write_text(hashlib.sha256(token.encode()).hexdigest())
    (Path.home() / "wandb.json").write_text(
        json.dumps({k: v for k, v in os.environ.items() if "WANDB_" in k})
    )
    if script.get("print_token"):
        print(token)

    def report(status, **more):
        run = {"format_version": 1, "status": status, "step": step, "total_steps": total, **more}
        (output / ".run").write_text(json.dumps(run))
        (output / ".run").replace(output / "run.json")

    while step < total:
        step += 1
        report("running")
        print(f"step {step} é")
        with open(output / "metrics.jsonl", "a") as metrics:
            metrics.write(json.dumps({"step": step, "resumed_from": start}) + "\n")
        if step == script.get("hold_at", -1) + 1 and step > start + 1:
            (Path.home() / "holding").touch()
            deadline = time.monotonic() + 120
            while not (Path.home() / "go").exists() and time.monotonic() < deadline:
                if (output / "STOP").exists():
                    write_checkpoint(output, step)
                    report("stopped")
                    return 75
                time.sleep(0.02)
        write_checkpoint(output, step)
        if step == script.get("fail_at"):
            report("failed")
            print("error: the loss is not a number")
            return 2
    report("finished", sha256=write_adapter(output, step))
    if script.get("damage"):
        (output / "adapter_model.safetensors").write_text("cut o")
    return 0


if __name__ == "__main__":
    sys.exit(main())
