"""SmolVLM against transformers: a tiny random one, and the released one if MINIRLHF_REAL_MODELS is set."""

import os

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoProcessor

from minirlhf.config import DPOConfig, ExportConfig, GRPOConfig, SFTConfig
from minirlhf.data.hub import model_folder
from minirlhf.data.image_tokens import images_in
from minirlhf.dpo import train as train_dpo
from minirlhf.export import export
from minirlhf.grpo import train as train_grpo
from minirlhf.model.adapter_files import load_adapter
from minirlhf.model.forward import ForwardPass
from minirlhf.model.sample import Sample
from minirlhf.model.vision.tower import normalised
from minirlhf.plan.memory import Plan
from minirlhf.sampling.scheduler import complete
from minirlhf.sampling.settings import Sampling
from minirlhf.sft import train as train_sft
from tests import tiny
from tests.model import plain
from tests.model.vision import sides
from tests.model.vision.sides import IMAGE, text, turn
from tests.tiny_smolvlm import TILE, write_smolvlm
from tests.tiny_vision import random_image

ANSWER = turn("assistant", text("There."))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_smolvlm(tmp_path_factory.mktemp("smolvlm"))


def asked(image):
    return {"images": [image], "messages": [turn("user", IMAGE, text("What is on the screen?")), ANSWER]}


def our_prompt(folder, row, **settings):
    """The ids before the last answer."""
    (example,) = sides.examples(folder, [row], **settings)
    last_untrained = max(at for at, trained in enumerate(example.trained) if not trained)
    return example.ids[: last_untrained + 1]


def their_inputs(folder, row, **settings):
    processor = AutoProcessor.from_pretrained(folder)
    prompt = processor.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)
    return processor(text=prompt, images=row["images"] or None, return_tensors="pt", **settings)


def assert_same_inputs(ids, theirs):
    wanted = theirs["input_ids"][0].tolist()
    assert len(ids) == len(wanted)
    assert len({their for our, their in zip(ids, wanted) if our != their}) <= 1  # the image's placeholder
    assert all(our == their for our, their in zip(ids, wanted) if our >= 0)
    if "pixel_values" in theirs:
        pixels = torch.stack([normalised(tile).permute(2, 0, 1) for tile in images_in([ids])])
        torch.testing.assert_close(pixels, theirs["pixel_values"][0], atol=1e-6, rtol=0)


def greedy(model, ids, count, adapters=()):
    (completion,) = complete(model, adapters, [ids], [0], Sampling(None, 1, count, temperature=0), Plan(2048))
    return completion.ids


def their_greedy(model, inputs, count):
    return model.generate(**inputs, do_sample=False, max_new_tokens=count, eos_token_id=None)[
        0, -count:
    ].tolist()


@pytest.mark.parametrize("size", [(150, 90), (61, 200), (20, 20), (97, 33), (300, 7)])
@pytest.mark.parametrize("tiles", [1, 2, 3])
def test_pixels_and_ids(base, size, tiles):
    row, edge = asked(random_image(*size)), tiles * TILE
    ids = our_prompt(base, row, max_pixels=(edge + 5) ** 2)
    assert_same_inputs(ids, their_inputs(base, row, size={"longest_edge": edge}))


def test_a_processor_that_does_not_split(tmp_path):
    folder, row = write_smolvlm(tmp_path, do_image_splitting=False), asked(random_image(150, 90))
    assert_same_inputs(our_prompt(folder, row), their_inputs(folder, row))


@pytest.mark.parametrize("backend", plain.BACKENDS)
@pytest.mark.parametrize("row", sides.chats(), ids=["one", "two in a turn", "two turns", "none"])
def test_logits_and_greedy_tokens(base, row, backend):
    ids, inputs, theirs = our_prompt(base, row), their_inputs(base, row), sides.their_model(base)
    assert_same_inputs(ids, inputs)
    model = sides.our_model(base, [ids], backend)
    wanted = theirs(**inputs).logits[0, :-1].detach()
    torch.testing.assert_close(sides.our_logits(model, [ids]), wanted, atol=1e-4, rtol=0)
    assert greedy(model, ids, 8) == their_greedy(theirs, inputs, 8)


@pytest.mark.parametrize("budget", [2048, 16], ids=["in one pass", "in turns"])
def test_gradients_under_a_shared_prompt_are_pefts(base, budget, tmp_path):
    row, folder = asked(random_image()), tiny.write_adapter(tmp_path, base)
    ids, inputs = our_prompt(base, row), their_inputs(base, row)
    answers = [plain.some_ids(count, count) for count in (1, 5, 9)]
    model = sides.our_model(base, [ids])
    adapter = plain.on_device(tiny.random_adapter(model.shape), "cpu", trained=True)
    forward = ForwardPass(model, [adapter], Plan(budget))
    plain.backward(forward, [Sample(ids, answer) for answer in answers])

    theirs = PeftModel.from_pretrained(sides.their_model(base), folder, is_trainable=True)
    for answer in answers:
        tokens = torch.cat([inputs["input_ids"], torch.tensor([answer])], 1)
        logits = theirs(input_ids=tokens, pixel_values=inputs["pixel_values"]).logits[0, len(ids) - 1 : -1]
        logits.log_softmax(-1)[range(len(answer)), answer].sum().backward()
    assert sum(x.requires_grad for x in theirs.parameters()) == 2 * len(adapter)
    for module, factors in adapter.items():
        for part, tensor in zip("AB", factors):
            name = f"base_model.model.{model.shape.names.in_peft(module)}.lora_{part}.default.weight"
            assert plain.relative_error(tensor.grad, theirs.get_parameter(name).grad) < 1e-4


def test_every_stage_runs_and_the_export_answers_alike(base, tmp_path):
    rows = [{"images": [random_image(seed=seed)], "prompt": "Where?"} for seed in range(2)]
    common = {"max_steps": 1, "batch_size": 2, "lora_r": 2, "learning_rate": 1e-2, "bf16": False}
    config = SFTConfig(
        model_name=str(base), max_pixels=(2 * TILE) ** 2, output_dir=f"{tmp_path}/sft", **common
    )
    adapter = train_sft(config, [row | {"completion": "Here."} for row in rows])
    config = DPOConfig(sft_model_path=str(adapter), output_dir=f"{tmp_path}/dpo", **common)
    adapter = train_dpo(config, [row | {"chosen": "Here.", "rejected": "No."} for row in rows])
    sampling = {"num_generations": 2, "max_completion_length": 4, "test_size": 0}
    config = GRPOConfig(sft_model_path=str(adapter), output_dir=f"{tmp_path}/grpo", **common, **sampling)
    adapter = train_grpo(config, rows, [lambda completion_ids, **_: [ids[0] for ids in completion_ids]])
    merged = export(
        ExportConfig(sft_model_path=str(adapter), output_dir=f"{tmp_path}/merged", dtype="float32")
    )

    row = asked(random_image())
    ids, inputs = our_prompt(base, row, max_pixels=(2 * TILE) ** 2), their_inputs(merged, row)
    assert_same_inputs(ids, inputs)
    model = sides.our_model(base, [ids])
    got = sides.our_logits(model, [ids], [load_adapter(str(adapter), model.shape)])
    wanted = sides.their_model(merged)(**inputs).logits[0, :-1].detach()
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    assert (got - sides.our_logits(model, [ids])).abs().max() > 0.01


@pytest.mark.skipif(not os.environ.get("MINIRLHF_REAL_MODELS"), reason="downloads 500 MB, and takes minutes")
def test_the_released_model_on_sample_screenshots(shared):
    folder = model_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    theirs = sides.their_model(folder, attn_implementation="sdpa")
    for scenario in sorted(path for path in (shared / "episodes").iterdir() if any(path.rglob("*.png"))):
        row = asked(Image.open(min(scenario.rglob("*.png"))))
        assert_same_inputs(our_prompt(folder, row), their_inputs(folder, row))  # at the released tiling
        ids, inputs = (
            our_prompt(folder, row, max_pixels=512**2),
            their_inputs(folder, row, size={"longest_edge": 512}),
        )
        assert_same_inputs(ids, inputs)
        assert greedy(sides.our_model(folder, [ids], "native"), ids, 16) == their_greedy(theirs, inputs, 16)
