"""The same rows, as we encode and score them and as transformers does."""

import torch

from minirlhf.config import SFTConfig
from minirlhf.jobs.job import load_job
from minirlhf.model.forward import ForwardPass
from minirlhf.model.layout import Packed, Path
from minirlhf.model.sample import Sample
from minirlhf.model.vision.image_features import ImageFeatures
from minirlhf.model.weights import Weights
from minirlhf.plan.memory import Plan
from tests.model import plain
from tests.tiny_vision import IMAGE_PAD, random_image

IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *parts):
    return {"role": role, "content": list(parts)}


def chats():
    """Images of several sizes, some with windows cut by an edge; two in a turn; one after an answer; none."""
    wide, small, tall = random_image(150, 90, 1), random_image(90, 60, 2), random_image(70, 230, 3)
    answer = turn("assistant", text("Click the button."))
    asked = turn("user", IMAGE, text("Where is it?"))
    return [
        {"images": [wide], "messages": [asked, answer]},
        {"images": [small, tall], "messages": [turn("user", text("This"), IMAGE, text("or"), IMAGE), answer]},
        {
            "images": [tall, wide],
            "messages": [turn("system", text("Be brief.")), asked, answer, asked, answer],
        },
        {"images": [], "messages": [turn("user", text("And with no image?")), answer]},
    ]


def examples(folder, rows, **settings):
    return load_job(SFTConfig(model_name=str(folder), **settings), rows).train


def our_model(folder, sequences, backend="formula", dtype=torch.float32, nf4=False):
    model = plain.load(folder, backend, dtype, nf4)
    model.images = ImageFeatures(Weights(folder, model.shape), model.shape.vision, model.device, dtype)
    model.images.add(sequences)
    return model


@torch.no_grad()
def our_logits(model, sequences, adapters=()):
    """Of all but each sequence's last token, from one packed pass."""
    packed = Packed(model)
    for ids in sequences:
        packed.add_segment(Path.of(Sample(ids, []), True), 0, len(ids) - 1, None)
    hidden = ForwardPass(model, adapters, Plan(1)).hidden(packed, [*range(len(packed.tokens))])
    return (hidden.float() @ model.lm_head.float().T).cpu()


def their_model(folder, **options):
    from transformers import AutoModelForImageTextToText

    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True, **options}
    model, report = AutoModelForImageTextToText.from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model


def their_processor(folder):
    from transformers import Qwen2VLImageProcessorPil

    return Qwen2VLImageProcessorPil.from_pretrained(folder)


def their_inputs(folder, rows, prompts=False):
    """A batch padded on the left, of whole chats or of what comes before their last answers."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    pixels = their_processor(folder)([image for row in rows for image in row["images"]], return_tensors="pt")
    counts, texts = iter((pixels["image_grid_thw"].prod(1) // 4).tolist()), []
    for row in rows:
        chat = row["messages"][:-1] if prompts else row["messages"]
        rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=prompts)
        first, *rest = (rendered if prompts else rendered.rstrip("\n")).split("<|image_pad|>")
        texts.append(first + "".join("<|image_pad|>" * next(counts) + piece for piece in rest))
    batch = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    return {**batch, **pixels, "mm_token_type_ids": (batch["input_ids"] == IMAGE_PAD).int()}


def their_logits(model, inputs):
    """In the order of `our_logits`."""
    return model(**inputs).logits[:, :-1][inputs["attention_mask"][:, :-1].bool()]


def padded(ids):
    return [IMAGE_PAD if token < 0 else token for token in ids]
