"""Both families against transformers and PEFT, with images of different sizes in one batch."""

import io
import json
import warnings

import numpy
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig
from transformers.image_utils import load_image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from minirlhf.config import PROJECTIONS, ExportConfig, GenerateConfig
from minirlhf.data.examples import encode_prompts
from minirlhf.data.image_tokens import grid_of, images_in, places
from minirlhf.data.imaging import read_imaging
from minirlhf.data.prompts import choose_format
from minirlhf.data.rows import as_rows
from minirlhf.data.source import STAGE_FILE, find_source
from minirlhf.errors import UserError
from minirlhf.export import export
from minirlhf.model.adapter_files import adapter_files, load_adapter
from minirlhf.model.forward import ForwardPass
from minirlhf.model.vision.qwen import patches
from minirlhf.model.weights import Weights
from minirlhf.plan.architecture import read_architecture
from minirlhf.plan.families.qwen2_5_vl import NAMES
from minirlhf.plan.memory import Plan
from minirlhf.sampling.scheduler import complete
from minirlhf.sampling.settings import Sampling
from minirlhf.sft import as_samples
from tests import tiny, tiny_vision
from tests.model import plain
from tests.model.vision import sides

pytestmark = pytest.mark.slow

ROWS = sides.chats()
REAL = ("Qwen2.5-VL-3B-Instruct", "Qwen3-VL-4B-Instruct")


def sequences(folder, rows=ROWS):
    return [example.ids for example in sides.examples(folder, rows)]


def assert_same_logits(folder, theirs, adapters=(), rows=ROWS, ours=None, **options):
    ids = sequences(folder, rows)
    got = sides.our_logits(sides.our_model(ours or folder, ids, **options), ids, adapters)
    with torch.no_grad():
        wanted = sides.their_logits(theirs, sides.their_inputs(folder, rows))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)


def saved_as(kind):
    image, file, options = tiny_vision.random_image(131, 77), io.BytesIO(), {"format": "PNG"}
    if kind in ("RGBA", "LA"):
        image = image.convert(kind)
        image.putalpha(tiny_vision.random_image(131, 77, seed=1).convert("L"))
    elif kind.startswith("turned"):
        exif = Image.Exif()
        exif[0x0112] = 6
        options = {"format": kind.split()[1], "exif": exif}
    elif kind == "transparent P":
        image, options = (
            image.convert("P"),
            {"format": "PNG", "transparency": image.convert("P").getpixel((0, 0))},
        )
    else:
        image, options = image.convert(kind), {"format": "JPEG" if kind == "CMYK" else "PNG"}
    image.save(file, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "kind", ["RGB", "L", "1", "P", "CMYK", "RGBA", "LA", "transparent P", "turned JPEG", "turned PNG"]
)
def test_pixel_values(base, kind):
    opened = Image.open(io.BytesIO(saved_as(kind)))
    wanted = sides.their_processor(base)(
        [load_image(opened) if "turned" in kind else opened], return_tensors="pt"
    )
    for given in (saved_as(kind), opened):
        (image,) = images_in(sequences(base, [{"prompt": "?", "completion": "!", "images": [given]}]))
        assert [1, *(2 * side for side in grid_of(image))] == wanted["image_grid_thw"][0].tolist()
        both_frames = patches(image)[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1)
        torch.testing.assert_close(both_frames, wanted["pixel_values"], atol=1e-6, rtol=0)


@pytest.mark.parametrize(("least", "most"), [(3136, 12845056), (65536, 200704), (100, 500)])
def test_sizes(least, most, tmp_path):
    folder = tiny_vision.write_vision_model(tmp_path, min_pixels=least, max_pixels=most)
    imaging = read_imaging([folder], read_architecture(folder).vision)
    halves = [(14 + 28 * n, 42 + 28 * n) for n in range(8)]
    for size in (
        *halves,
        (1, 1),
        (3, 600),
        *numpy.random.default_rng(0).integers(30, 5000, (300, 2)).tolist(),
    ):
        assert tuple(28 * side for side in imaging.grid(*size)) == smart_resize(*size, 28, least, most)


@pytest.mark.parametrize(("name", "tokens"), [*zip(REAL, (609, 475))])
def test_real_configs_give_the_tensors_and_tokens_of_transformers(shared, name, tokens):
    folder = shared / "episodes" / "models" / name
    shape = read_architecture(folder)
    with torch.device("meta"):
        theirs = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    assert shape.tensors() == {
        NAMES.plain(key): tuple(value.shape) for key, value in theirs.named_parameters()
    }
    assert numpy.prod(read_imaging([folder], shape.vision).grid(600, 800)) == tokens


def test_ids_and_positions(base):
    inputs, ours = sides.their_inputs(base, ROWS), sequences(base)
    del inputs["pixel_values"]
    positions = sides.their_model(base).model.get_rope_index(**inputs)[0].permute(1, 2, 0)
    for ids, wanted, at, mask in zip(ours, inputs["input_ids"], positions, inputs["attention_mask"].bool()):
        assert sides.padded(ids) == wanted[mask].tolist()
        assert [*map(list, places(ids))] == at[mask].tolist()


@pytest.mark.parametrize("backend", plain.BACKENDS)
def test_logits(base, backend):
    assert_same_logits(base, sides.their_model(base), backend=backend)


def test_logits_at_the_real_head_sizes_with_a_tied_head(base, tmp_path):
    family = read_architecture(base).vision.family
    rope = {"rope_type": "default", "rope_theta": 1e6}
    rope["mrope_section"] = [24, 20, 20] if family == "qwen3_vl" else [16, 24, 24]
    text = {
        "hidden_size": 256,
        "num_attention_heads": 2,
        "rope_parameters": rope,
        "tie_word_embeddings": True,
    }
    text |= {"head_dim": 128} if family == "qwen3_vl" else {}
    tower = {"hidden_size": 160} | (
        {"num_position_embeddings": 2304} if "head_dim" in text else {"window_size": 112}
    )
    folder = tiny_vision.write_vision_model(tmp_path, family, text=text, vision=tower)
    assert_same_logits(
        folder, sides.their_model(folder), rows=[{**ROWS[0], "images": [tiny_vision.random_image(300, 260)]}]
    )


def test_the_first_releases_names_and_flat_config(qwen25, tmp_path):
    assert_same_logits(qwen25, sides.their_model(qwen25))
    new = tiny_vision.write_vision_model(tmp_path)
    assert len({Weights(folder, read_architecture(folder)).fingerprint() for folder in (qwen25, new)}) == 1


def test_a_model_as_transformers_saves_it(base, tmp_path):
    theirs = sides.their_model(base)
    theirs.save_pretrained(tmp_path, max_shard_size="200KB")
    assert_same_logits(base, theirs, ours=tmp_path)


def test_bf16_is_near_fp32(base):
    ids = sequences(base)
    half, full = (
        sides.our_logits(sides.our_model(base, ids, dtype=d), ids) for d in (torch.bfloat16, torch.float32)
    )
    assert 0 < plain.relative_error(half, full) < 0.05


def test_nf4_is_on_the_language_model_alone(base):
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,
        llm_int8_skip_modules=["model.visual", "lm_head"],
    )
    assert_same_logits(
        base, sides.their_model(base, quantization_config=nf4, device_map="cpu").train(), nf4=True
    )


@pytest.mark.parametrize("backend", plain.BACKENDS)
@pytest.mark.parametrize("decode_rows", [2, 8])
def test_greedy_tokens(base, backend, decode_rows):
    inputs = sides.their_inputs(base, ROWS, prompts=True)
    wanted = sides.their_model(base).generate(
        **inputs,
        max_new_tokens=12,
        do_sample=False,
        eos_token_id=None,
        return_dict_in_generate=True,
        output_logits=True,
    )
    source, config = find_source(str(base), None), GenerateConfig()
    rows = as_rows({"prompt": row["messages"][:-1], "images": row["images"]} for row in ROWS)
    ids = [prompt.ids for prompt in encode_prompts(rows, choose_format(source.tokenizer, config, {}), config)]
    sampling, plan = Sampling(source.tokenizer, 2, 12, temperature=0), Plan(64, decode_rows=decode_rows)
    got = complete(sides.our_model(base, ids, backend), [], ids, range(len(ids)), sampling, plan)
    assert [each.ids for each in got] == wanted.sequences[:, -12:].repeat_interleave(2, 0).tolist()
    best = torch.stack(wanted.logits, 1).log_softmax(-1).amax(-1).repeat_interleave(2, 0)
    torch.testing.assert_close(torch.tensor([each.logprobs for each in got]), best, atol=1e-4, rtol=0)


def in_peft(base, adapter, folder):
    for name, content in adapter_files(adapter, read_architecture(base), str(base)).items():
        (folder / name).write_bytes(content)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="peft")
        model = PeftModel.from_pretrained(sides.their_model(base), folder, is_trainable=True).eval()
    held = {name.replace(".default", "") for name, _ in model.named_parameters() if "lora_" in name}
    assert held == set(load_file(folder / "adapter_model.safetensors"))
    return model


def assert_same_gradients(base, ours, rows, examples, folder):
    """`ours` holds the gradient of the sum of the examples' trained log-probs."""
    theirs = in_peft(base, ours, folder)
    targets = torch.tensor([token for example in examples for token in sides.padded(example.ids[1:])])
    trained = torch.tensor([mark for example in examples for mark in example.trained[1:]])
    assert tiny_vision.IMAGE_PAD not in targets[trained]
    logprobs = sides.their_logits(theirs, sides.their_inputs(base, rows)).log_softmax(-1)
    logprobs[trained].gather(1, targets[trained, None]).sum().backward()
    wanted = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    for module, factors in ours.items():
        for part, tensor in zip("AB", factors):
            assert (
                plain.relative_error(
                    tensor.grad,
                    wanted[f"base_model.model.{NAMES.in_peft(module)}.lora_{part}.default.weight"],
                )
                < 1e-4
            )


@pytest.mark.parametrize("plan", [Plan(4096), Plan(1, recompute_layers=3)], ids=["packed", "recomputed"])
@pytest.mark.parametrize("answers_only", [True, False])
def test_lora_gradients(base, plan, answers_only, tmp_path):
    examples = sides.examples(base, ROWS, completion_only_loss=answers_only)
    adapter = tiny.random_adapter(read_architecture(base)).factors
    forward = ForwardPass(sides.our_model(base, [example.ids for example in examples]), [adapter], plan)
    plain.backward(forward, as_samples(examples))

    assert_same_gradients(base, adapter, ROWS, examples, tmp_path)


@pytest.mark.parametrize("again", [False, True])
def test_lora_gradients_of_a_group_too_large_for_one_pass(base, again, tmp_path):
    rows = [
        {**ROWS[1], "messages": [ROWS[1]["messages"][0], sides.turn("assistant", sides.text(answer))]}
        for answer in ("Yes.", "No.", "Both")
    ]
    examples, adapter = sides.examples(base, rows), tiny.random_adapter(read_architecture(base)).factors
    samples = as_samples(examples)
    plan = Plan(4, recompute_layers=2, recompute_prompts=again)
    forward = ForwardPass(sides.our_model(base, [samples[0].prompt_ids]), [adapter], plan)
    assert plain.backward(forward, samples) == [1, 1, 1]
    assert_same_gradients(base, adapter, rows, examples, tmp_path)


@pytest.mark.parametrize(
    "plan", [Plan(4096), Plan(4), Plan(4, recompute_prompts=True)], ids=["one", "kept", "again"]
)
def test_lora_gradients_of_rows_that_share_the_text_before_their_images(base, plan, tmp_path):
    rows = [{**ROWS[2], "images": ROWS[2]["images"][::step]} for step in (1, -1)]
    examples, adapter = sides.examples(base, rows), tiny.random_adapter(read_architecture(base)).factors
    first, second = as_samples(examples)
    assert first.prompt_ids == second.prompt_ids and first.completion_ids[0] < 0
    model = sides.our_model(base, [example.ids for example in examples])
    forward = ForwardPass(model, [adapter], plan)
    plain.backward(forward, [first, second])
    assert_same_gradients(base, adapter, rows, examples, tmp_path)


def test_logits_when_deepstack_reaches_the_last_layer(tmp_path):
    folder = tiny_vision.write_vision_model(tmp_path, "qwen3_vl", text={"num_hidden_layers": 2})
    assert_same_logits(folder, sides.their_model(folder))


def test_an_uneven_adapter_loads_in_peft(base, tmp_path):
    shape = read_architecture(base)
    adapter = tiny.random_adapter(shape, targets=["up_proj", "q_proj"]).factors
    adapter |= dict([*tiny.random_adapter(shape, rank=2, alpha=3, targets=["down_proj"]).factors.items()][:1])
    assert_same_logits(base, in_peft(base, adapter, tmp_path), [adapter])
    assert load_adapter(str(tmp_path), shape).keys() == adapter.keys()


@torch.no_grad()
def saved_by_peft(base, folder, **settings):
    torch.manual_seed(0)
    model = get_peft_model(sides.their_model(base), LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(0, 0.05)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {
            "target_modules": ["q_proj", "v_proj"],
            "rank_pattern": {"language_model.layers.1.self_attn.q_proj": 3},
        },
        {"target_modules": r".*language_model.*\.(o|gate|down)_proj"},
        {"target_modules": list(PROJECTIONS), "exclude_modules": r".*visual.*"},
    ],
    ids=["names", "regex", "excluded"],
)
def test_peft_adapters_load_here(base, settings, tmp_path):
    theirs = saved_by_peft(base, tmp_path, **settings)
    assert_same_logits(base, theirs, [load_adapter(str(tmp_path), read_architecture(base))])


def test_an_adapter_on_the_tower_is_refused(base, tmp_path):
    saved_by_peft(base, tmp_path, target_modules="all-linear")
    with pytest.raises(UserError, match=r"visual.* has no place.*such as a vision tower"):
        load_adapter(str(tmp_path), read_architecture(base))


@pytest.mark.parametrize(
    ("family", "old"), [("qwen2_5_vl", True), ("qwen2_5_vl", False), ("qwen3_vl", False)]
)
def test_an_export_loads_in_transformers_and_resizes_as_training_did(family, old, tmp_path):
    base = tiny_vision.write_vision_model(
        tmp_path / "base", family, old=old, text={"tie_word_embeddings": old}
    )
    adapter = tiny.write_adapter(tmp_path / "adapter", base)
    (adapter / STAGE_FILE).write_text(json.dumps({"max_pixels": 6000}))
    merged = export(
        ExportConfig(sft_model_path=str(adapter), output_dir=str(tmp_path / "merged"), dtype="float32")
    )
    assert (
        sequences(merged)
        == [example.ids for example in sides.examples(base, ROWS, max_pixels=6000)]
        != sequences(base)
    )
    theirs = sides.their_model(merged)
    assert_same_logits(merged, theirs, [load_adapter(str(adapter), read_architecture(base))], ours=base)
    assert_same_logits(merged, theirs)


@pytest.mark.parametrize("settings", [{"prompt_template": "Q: {prompt}\nA:"}, {"system_prompt": "Look."}])
def test_an_exports_chat_template_places_images_as_training_did(qwen25, settings, tmp_path):
    adapter = tiny.write_adapter(tmp_path / "adapter", qwen25)
    (adapter / STAGE_FILE).write_text(json.dumps(settings))
    merged = export(ExportConfig(sft_model_path=str(adapter), output_dir=str(tmp_path / "merged")))
    (example,) = sides.examples(adapter, [{**ROWS[0], "prompt": "Where is it?", "completion": "Here."}])
    wanted = sides.padded(example.ids[: example.trained.index(True)])
    assert sides.their_inputs(merged, ROWS[:1], prompts=True)["input_ids"][0].tolist() == wanted
