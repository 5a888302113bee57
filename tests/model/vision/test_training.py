"""Rows with images through every command, and how often the tower works."""

import dataclasses
import json
import shutil
import subprocess
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.tiny_runs import finish, start
from minirlhf import dpo, grpo, sft
from minirlhf.config import DPOConfig, EvalConfig, GenerateConfig, GRPOConfig, SFTConfig
from minirlhf.config.run import Sizes
from minirlhf.errors import UserError
from minirlhf.eval import evaluate
from minirlhf.generate import generate
from minirlhf.jobs.job import load_job
from minirlhf.kernels.head import Drawn
from minirlhf.model import runtime
from minirlhf.model.distributed import ProcessGroup
from minirlhf.model.dropout import Dropout
from minirlhf.model.forward import ForwardPass
from minirlhf.model.layout import Packed, Path
from minirlhf.model.sample import Sample
from minirlhf.model.vision import image_features
from minirlhf.model.vision.qwen import QwenTower
from minirlhf.plan.architecture import read_architecture
from minirlhf.plan.memory import Hardware, Plan, Planner
from minirlhf.sampling.scheduler import complete
from minirlhf.sampling.settings import Sampling
from tests import tiny
from tests.model import plain
from tests.model.vision import sides
from tests.run.faults import gradients, relative_gap, stopped_after
from tests.run.test_distributed import LOOPBACK, free_port
from tests.tiny_vision import IMAGE_PAD, random_image, write_image

pytestmark = pytest.mark.slow

ADAPTER = "adapter_model.safetensors"
WORDS = ("left", "right", "up", "down")


def spread(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


@pytest.fixture
def data(tmp_path):
    """Four rows that differ in their pixels and answers alone, and a fifth with a copy of the first image."""
    lines = []
    for number in range(5):
        write_image(tmp_path / "data" / "shots" / f"{number}.png", seed=number % 4)
        row = {"prompt": "Which way?", "images": [f"shots/{number}.png"], "completion": WORDS[number % 4]}
        lines.append(json.dumps(row | {"chosen": row["completion"], "rejected": "none"}))
    (tmp_path / "data" / "rows.jsonl").write_text("\n".join(lines))
    return tmp_path / "data" / "rows.jsonl"


@pytest.fixture
def looks():
    """A weak reference to the tower, for each image that it is shown."""
    calls, real = [], QwenTower.encode

    def call(tower, *args):
        calls.append(weakref.ref(tower))
        return real(tower, *args)

    with mock.patch.object(QwenTower, "encode", call):
        yield calls


def train(stage, base, data, output, **settings):
    settings = {"lora_r": 4, "batch_size": 2, "learning_rate": 1e-2, "bf16": False, **settings}
    settings |= {"model_name": str(base), "dataset_path": str(data), "output_dir": str(output)}
    if stage == "grpo":
        sampling = {"num_generations": 4, "max_completion_length": 6, "num_iterations": 2, "beta": 0.1}
        return grpo.train(GRPOConfig(**sampling, **settings), rewards=[spread])
    return sft.train(SFTConfig(**settings)) if stage == "sft" else dpo.train(DPOConfig(**settings))


def test_sft_learns_answers_that_only_the_image_tells(base, data, tmp_path):
    out = train("sft", base, data, tmp_path / "out", max_steps=60, batch_size=5, lora_r=8, lora_alpha=16)
    config = GenerateConfig(
        model_name=str(out), dataset_path=str(data), temperature=0, max_completion_length=8
    )
    assert [row["completion"] for row in generate(config)] == [*WORDS, WORDS[0]]


@pytest.mark.parametrize("stage", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("nf4", [False, True])
def test_the_tower_sees_each_image_once_and_is_gone_before_the_decoder_loads(
    base, data, looks, stage, nf4, tmp_path
):
    def load(*args, real=runtime.load_decoder):
        assert looks and not any(tower() for tower in looks)
        return real(*args)

    with mock.patch.object(runtime, "load_decoder", load), gradients() as found:
        train(stage, base, data, tmp_path / "out", max_steps=6, test_size=0.2, use_4bit=nf4)
    assert len(looks) == 4
    assert len(found) >= 6 and found[0].norm() > 0


def test_dpo_tells_pairs_apart_by_their_images(base, tmp_path):
    rows = [{"prompt": "?", "images": [random_image(seed=n)], "chosen": "a", "rejected": "b"} for n in (0, 1)]
    config = DPOConfig(model_name=str(base), output_dir=str(tmp_path), max_steps=1, bf16=False)
    dpo.train(config, rows)
    reference = json.loads((tmp_path / "checkpoint-1" / "state.json").read_text())["state"]["reference"]
    assert len({tuple(sums) for sums in reference.values()}) == 2


def test_a_short_run_encodes_only_the_images_that_it_reaches(qwen25, data, looks, tmp_path):
    train("sft", qwen25, data, tmp_path / "out", max_steps=1, batch_size=1)
    assert len(looks) == 1


@pytest.mark.parametrize("stage", ["sft", "dpo", "grpo"])
def test_a_run_resumes_to_the_same_bits_after_its_data_has_moved(base, data, stage, tmp_path):
    settings = {"max_steps": 7, "lora_dropout": 0.1, "disable_dropout": False}
    whole = train(stage, base, data, tmp_path / "whole", **settings)
    with stopped_after(5):  # within GRPO's second rollout
        train(stage, base, data, tmp_path / "out", **settings)
    moved = shutil.move(data.parent, tmp_path / "elsewhere") / data.name
    out = train(stage, base, moved, tmp_path / "out", **settings)
    assert (out / ADAPTER).read_bytes() == (whole / ADAPTER).read_bytes()


def test_another_image_or_size_is_another_run(qwen25, data, tmp_path):
    with stopped_after(1):
        train("sft", qwen25, data, tmp_path / "out")
    with pytest.raises(UserError, match="different run: max_pixels"):
        train("sft", qwen25, data, tmp_path / "out", max_pixels=5000)
    write_image(data.parent / "shots" / "2.png", seed=9)
    with pytest.raises(UserError, match="different run: the data set"):
        train("sft", qwen25, data, tmp_path / "out")


@pytest.mark.parametrize("stage", ["sft", "grpo"])
def test_micro_batches_never_change_the_gradient(base, data, stage, tmp_path):
    settings = {"max_steps": 1, "batch_size": 4, "lora_dropout": 0.2, "disable_dropout": False}
    with gradients() as found:
        for tokens in (4096, 1):
            train(stage, base, data, tmp_path / str(tokens), micro_batch_tokens=tokens, **settings)
    assert relative_gap(found[1], found[0]) < 1e-4


def test_two_processes_share_the_encoding_and_train_alike(qwen25, data, tmp_path):
    def argv(output, batch):
        files = [f"model_name={qwen25}", f"dataset_path={data}", f"output_dir={tmp_path / output}"]
        return ["sft", *files, f"batch_size={batch}", "max_steps=2", "bf16=false", "learning_rate=0.01"]

    shared = {**LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    ranks = [start(argv("two", 2), tmp_path / f"log{n}", None, {**shared, "RANK": str(n)}) for n in (0, 1)]
    try:
        assert [finish(rank) for rank in ranks] == [0, 0], (tmp_path / "log0").read_text()
    finally:
        for rank in ranks:
            rank.kill()
    sft.main(argv("one", 4)[1:])
    one, two = (
        [line["loss"] for line in tiny.read_lines(tmp_path / name / "metrics.jsonl")]
        for name in ("one", "two")
    )
    assert len(one) == 2 and two == pytest.approx(one, rel=1e-4)


def test_rows_that_share_a_system_turn_are_still_spread_evenly(qwen25):
    rows = [{"prompt": "?", "completion": "!", "images": [random_image(seed=seed)]} for seed in range(7)]
    processes = ProcessGroup(gpu=False)
    processes.size = 2
    samples = sft.as_samples(sides.examples(qwen25, [*rows, {**rows[0], "images": []}]))
    assert len(processes.share([(sample,) for sample in samples])) == 4


def test_eval_shows_each_adapter_images_at_its_own_size(base, data, looks, tmp_path):
    adapters = [
        str(train("sft", base, data, tmp_path / str(n), max_steps=1, max_pixels=n)) for n in (5000, 20000)
    ]
    del looks[:]
    config = EvalConfig(adapters=adapters, eval_dataset_path=str(data), output_dir=str(tmp_path / "eval"))
    results = evaluate(
        dataclasses.replace(config, max_completion_length=4, include_trained=True), rewards=[spread]
    )
    assert {"base", "5000", "20000"} <= set(results["models"])
    assert len(looks) == 8


def test_a_sampled_image_pad_is_an_ordinary_token(base):
    (example,) = sides.examples(base, sides.chats()[:1])
    model, prompt = sides.our_model(base, [example.ids]), example.ids[: example.trained.index(True)]
    pads = torch.full((1, 1), IMAGE_PAD)

    def draw(logits, *_):
        return Drawn(pads, logits.log_softmax(-1).gather(1, pads), torch.zeros(1, 1))

    model.ops = replace(model.ops, draw=draw)
    (sampled,) = complete(model, [], [prompt], [0], Sampling(None, 1, 4, draft_tokens=0), Plan(64))
    with torch.no_grad():
        forward = ForwardPass(model, [], Plan(64))
        scored = plain.scored(forward, Sample(prompt, sampled.ids))
    assert sampled.ids == [IMAGE_PAD] * 4
    assert sampled.logprobs == pytest.approx(scored.tolist(), abs=1e-4)


def test_dropout_differs_between_images_and_between_the_cells_of_one(qwen25):
    rows = [{"prompt": "?", "completion": "!", "images": [random_image(seed=seed)]} for seed in (0, 1)]
    sequences = [example.ids for example in sides.examples(qwen25, rows)]
    model = sides.our_model(qwen25, sequences)
    dropout, packed = Dropout(model, 0.5, 0), Packed(model)
    for ids in sequences:
        packed.add_segment(Path.of(Sample(ids, []), True), 0, len(ids) - 1, None)
    with mock.patch.object(dropout, "masks", wraps=dropout.masks) as masks:
        ForwardPass(model, [], Plan(64), dropout=dropout).hidden(packed, [0])
    drawn = dropout.masks(*masks.call_args.args)(model.layers[0].qkv, 64)
    assert len(drawn.unique(dim=0)) == len(packed.tokens)


def test_a_full_disk_is_named_before_the_tower_loads(qwen25, data, looks, tmp_path):
    with (
        mock.patch.object(
            image_features, "shutil", SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=9))
        ),
        pytest.raises(UserError, match=r"features of 4 images take .* TMPDIR"),
    ):
        train("sft", qwen25, data, tmp_path / "out")
    assert not looks


QWEN25_VL_3B = {
    "model_type": "qwen2_5_vl",
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "image_token_id": 151655,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048},
}


def test_the_plan_counts_the_tower_as_a_phase_of_its_own(qwen25, tmp_path):
    rows = [{"prompt": "?", "completion": "!", "images": [random_image(800, 600)]}]
    work = load_job(SFTConfig(model_name=str(qwen25)), rows).workload(Sizes(1, 0))
    assert work.image_tokens == 609
    (tmp_path / "config.json").write_text(json.dumps(QWEN25_VL_3B))
    shape = read_architecture(tmp_path)
    planner = Planner(shape, dataclasses.replace(work, nf4=True), Hardware(True, 6 * 2**30, 2, 0))
    assert 2 * 668e6 < planner.encoding() < planner.peak(planner.choose())
    huge = dataclasses.replace(planner, work=dataclasses.replace(planner.work, image_tokens=40000))
    with pytest.raises(UserError, match=r"to encode images.*lower max_pixels"):
        huge.choose()


def test_check_counts_image_tokens_without_torch(qwen25, data):
    code = "import sys; from minirlhf.jobs.check import main; main(sys.argv[1:])"
    code += "; assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, f"model_name={qwen25}", f"dataset_path={data}", "--stage", "sft"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "user\n<|vision_start|><image of 3 rows by 5 columns of tokens><|vision_end|>Which" in done.stdout
    assert "Rows that repeat an earlier one: 1 (" in done.stdout
