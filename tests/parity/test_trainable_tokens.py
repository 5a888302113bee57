"""Rows of the embeddings and the head that train beside LoRA, against PEFT's trainable tokens."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from minirlhf import dpo, sft
from minirlhf.config import DPOConfig, ExportConfig, SFTConfig
from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.errors import UserError
from minirlhf.export import export
from minirlhf.jobs.job import load_job
from minirlhf.model.adapter_files import load_adapter
from minirlhf.model.forward import ForwardPass
from minirlhf.model.lora import rows_of
from minirlhf.model.sample import Sample
from minirlhf.plan.architecture import EMBEDDING, HEAD
from minirlhf.plan.memory import Plan
from minirlhf.sampling.scheduler import complete
from minirlhf.sampling.settings import Sampling
from tests import tiny
from tests.model import plain
from tests.parity.peers import their_model

TOKENS = [40, 7, 200]
PROMPT, ANSWERS = [*plain.some_ids(20), 7, 9], [[40, 11, 7, 12], [13, 40]]  # 200 is never seen
ROWS = [{"prompt": "Q or Z?", "completion": "Z"}]
COMMON = {"max_steps": 2, "lora_r": 2, "learning_rate": 0.02, "bf16": False}


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def folder(request, tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=request.param)


def their_logprobs(model, answer):
    return model(torch.tensor([PROMPT + answer])).logits[0, len(PROMPT) - 1 : -1].div(0.7).log_softmax(-1)


def our_logprobs(model, adapters, answer):
    return plain.scored(ForwardPass(model, adapters, Plan(99)), Sample(PROMPT, answer), 0.7)


@pytest.mark.parametrize("backend", ["formula", "native"])
def test_pefts_rows_give_its_scores_gradients_and_samples(folder, backend, tmp_path):
    model = plain.load(folder, backend)
    torch.manual_seed(0)
    indices = TOKENS if model.shape.tied else {"embed_tokens": TOKENS, "lm_head": TOKENS[:2]}
    theirs = get_peft_model(their_model(folder), LoraConfig(r=2, trainable_token_indices=indices))
    their_rows = [x for name, x in theirs.named_parameters() if "trainable_tokens_delta" in name]
    for values in their_rows:
        values.detach().normal_(0, 0.3)
    theirs.save_pretrained(tmp_path)
    for answer in ANSWERS:
        table = their_logprobs(theirs, answer)
        (table[range(len(answer)), answer].sum() - (table.exp() * table).sum()).backward()

    adapter = load_adapter(str(tmp_path), model.shape)
    ours = [adapter.rows[name].values.requires_grad_() for name in (EMBEDDING, HEAD)]
    forward = ForwardPass(model, [adapter], Plan(8, logit_chunk=3))
    plain.backward(forward, [Sample(PROMPT, answer) for answer in ANSWERS], 0.7, True)
    assert len(their_rows) == (1 if model.shape.tied else 2)
    for got, wanted in zip(ours, their_rows):
        assert plain.relative_error(got.grad, wanted.grad) < 1e-4

    completions = complete(
        model, [adapter], [PROMPT], [0], Sampling(None, 8, 12, temperature=0.7), Plan(99, decode_rows=8)
    )
    assert any(set(completion.ids[:-1]) & set(TOKENS) for completion in completions)
    for completion in completions:
        wanted = their_logprobs(theirs, completion.ids)[range(len(completion.ids)), completion.ids]
        assert completion.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)


def test_rows_train_pass_through_later_stages_load_in_peft_and_export(folder, tmp_path):
    find, model = load_tokenizer(folder).vocabulary.find, plain.load(folder)
    first = sft.train(
        SFTConfig(
            model_name=str(folder), trainable_tokens=["Q", "Z"], output_dir=f"{tmp_path}/sft", **COMMON
        ),
        ROWS,
    )
    config = DPOConfig(
        sft_model_path=str(first), trainable_tokens=["Z", "Y"], output_dir=f"{tmp_path}/dpo", **COMMON
    )
    second = dpo.train(config, [{"prompt": "Q or Z?", "chosen": "Z", "rejected": "Y"}])
    assert tiny.read_lines(second / "metrics.jsonl")[0]["loss"] == pytest.approx(0.6931, abs=1e-4)

    before, after = (load_adapter(str(run), model.shape) for run in (first, second))
    for name, matrix in ((EMBEDDING, model.embed_tokens), (HEAD, model.lm_head)):
        old, new = (
            dict(zip(rows.ids.tolist(), rows.values)) for rows in (before.rows[name], after.rows[name])
        )
        assert set(new) == {find(token) for token in "QZY"}
        assert torch.equal(new[find("Q")], old[find("Q")])
        assert not torch.equal(old[find("Z")], matrix[find("Z")])
        assert not torch.equal(new[find("Z")], old[find("Z")])

    answer = [find(token) for token in "QZYQ"]
    got = our_logprobs(model, [after], answer)
    merged = export(
        ExportConfig(sft_model_path=str(second), output_dir=f"{tmp_path}/merged", dtype="float32")
    )
    for theirs in (PeftModel.from_pretrained(their_model(folder), second), their_model(merged)):
        torch.testing.assert_close(got, their_logprobs(theirs, answer)[range(4), answer], atol=1e-4, rtol=0)
    assert (got - our_logprobs(model, [dict(after)], answer)).abs().max() > 0.01
    assert not rows_of([dict(after)])


@pytest.mark.parametrize("kind", ["zero", "mean", "twin"])
def test_a_token_that_was_never_trained_gets_a_warning_until_it_is_listed(kind, tmp_path, capsys):
    folder = tiny.write_model(tmp_path / "model")
    tensors, token = load_file(folder / "model.safetensors"), load_tokenizer(folder).vocabulary.find("Z")
    rows = tensors[EMBEDDING]
    rows[token] = {
        "zero": 1e-20,
        "mean": (rows.sum(0) - rows[token]) / (len(rows) - 1),
        "twin": rows[-1] + 1e-4,
    }[kind]
    save_file(tensors, folder / "model.safetensors")
    for listed in ([], ["Z"]):
        sft.train(
            SFTConfig(
                model_name=str(folder),
                trainable_tokens=listed,
                output_dir=f"{tmp_path}/{len(listed)}",
                **COMMON,
            ),
            ROWS,
        )
        messages = capsys.readouterr().err
        assert ("set trainable_tokens: ['Z']" in messages) == ("seems never" in messages) == (not listed)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainable_tokens": ["<plan>"]}, "trainable_tokens: the tokenizer has no token '<plan>'"),
        ({"lora_target_modules": ["q_proj", "in_proj_z"]}, "this model has no in_proj_z"),
    ],
)
def test_what_the_model_lacks_is_refused_before_any_weight_loads(folder, settings, message):
    with pytest.raises(UserError, match=message):
        load_job(SFTConfig(model_name=str(folder), **settings), ROWS)


def test_rows_that_do_not_fit_their_indices_are_refused(folder, tmp_path):
    get_peft_model(their_model(folder), LoraConfig(r=2, trainable_token_indices=TOKENS)).save_pretrained(
        tmp_path
    )
    for indices in ([40, 7], [40, 7, 10**6], "all"):
        tiny.edit_json(tmp_path / "adapter_config.json", trainable_token_indices=indices)
        with pytest.raises(UserError, match="the rows of embed_tokens do not fit"):
            load_adapter(str(tmp_path), plain.load(folder).shape)
