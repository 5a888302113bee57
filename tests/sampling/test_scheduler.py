"""Batched, cached decoding against one whole forward pass a completion."""

from dataclasses import replace

import pytest
import torch

from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.plan.memory import Plan
from minirlhf.sampling import scheduler
from minirlhf.sampling.batch import Decoding
from minirlhf.sampling.cache import Cache
from minirlhf.sampling.graphs import padded_size
from minirlhf.sampling.one_call import one_call_layers
from minirlhf.sampling.settings import Sampling
from minirlhf.sampling.workspace import Workspace
from tests import tiny
from tests.model import plain
from tests.model.plain import some_ids

PROMPTS = [some_ids(11), [1], some_ids(3, 1), some_ids(20, 2), some_ids(11)]
SEEDS = [10, 11, 12, 13, 14]
EOS_IDS = frozenset([2, *range(100, 125)])
SAMPLING = Sampling(None, count=3, max_tokens=14, temperature=0.8, eos_ids=EOS_IDS)
WIDE = Plan(1000, decode_rows=100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One layer has a window, shorter than prompts and completions, and the other has none."""
    window = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    return tiny.write_model(tmp_path_factory.mktemp("model"), "qwen2", **window)


@pytest.fixture(scope="module")
def model(folder):
    return plain.load(folder)


def adapters(model):
    return [plain.on_device(tiny.random_adapter(model.shape, seed=seed), model.device) for seed in (0, 5)]


def complete(model, sampling=SAMPLING, plan=WIDE, prompts=PROMPTS, seeds=SEEDS, capture=None, **options):
    options.setdefault("workspace", Workspace(capture))
    return scheduler.complete(model, adapters(model), prompts, seeds, sampling, plan, **options)


@pytest.fixture(scope="module")
def wanted(model):
    return complete(model)


def assert_same(got, wanted):
    assert [(c.ids, c.truncated) for c in got] == [(c.ids, c.truncated) for c in wanted]
    for ours, theirs in zip(got, wanted):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize("backend", plain.BACKENDS)
@pytest.mark.parametrize("nf4", [False, True])
def test_cached_equals_recomputed(folder, backend, nf4):
    model = plain.load(folder, backend, nf4=nf4)
    completions, both = complete(model, replace(SAMPLING, top_k=50), Plan(16, decode_rows=4)), adapters(model)
    assert len(completions) == 15
    for index, completion in enumerate(completions):
        recomputed = plain.logprobs(model, PROMPTS[index // 3], completion.ids, both, SAMPLING.temperature)
        assert completion.logprobs == pytest.approx(recomputed.tolist(), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("nf4", [False, True])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"head_dim": 32}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 6}),
    ],
)
def test_all_layers_in_one_call_equal_the_ops_one_by_one(family, settings, nf4, dtype, tmp_path):
    model = plain.load(
        tiny.write_model(tmp_path, family, intermediate_size=128, **settings), "native", dtype, nf4
    )
    together = complete(model)
    assert one_call_layers(model, Decoding(model, adapters(model)).terms, Cache(model, 1).layers)
    model.ops = replace(model.ops, join_layers=None)
    assert together == complete(model)


@pytest.mark.parametrize("backend", plain.BACKENDS)
def test_16_bit_sampling_stays_near_the_fp32_scorer(folder, model, backend):
    completions, both = complete(plain.load(folder, backend, torch.bfloat16)), adapters(model)
    gaps = [
        torch.tensor(c.logprobs) - plain.logprobs(model, PROMPTS[i // 3], c.ids, both, SAMPLING.temperature)
        for i, c in enumerate(completions)
    ]
    assert torch.cat(gaps).abs().mean() < 0.04


@pytest.mark.parametrize("backend", plain.BACKENDS)
@pytest.mark.parametrize("rows", [1, 2, 7])
def test_completions_do_not_depend_on_the_batch(folder, wanted, backend, rows):
    assert_same(complete(plain.load(folder, backend), plan=Plan(8, decode_rows=rows)), wanted)


def test_completions_depend_on_their_own_prompt_and_seed(model, wanted):
    assert_same(complete(model, prompts=PROMPTS[1:2], seeds=SEEDS[1:2]), wanted[3:6])  # no prefill at all
    assert len({tuple(c.ids) for c in wanted[:3] + wanted[-3:]}) == 6  # one prompt, two seeds
    assert complete(model, prompts=[], seeds=[]) == []


def test_any_id_of_the_eos_list_ends_a_row_and_stays_in_it(model, wanted):
    endless = complete(model, replace(SAMPLING, eos_ids=frozenset([10**6])))
    for got, whole in zip(wanted, endless, strict=True):
        assert len(whole.ids) == 14 and whole.truncated
        end = next((at + 1 for at, token in enumerate(whole.ids) if token in EOS_IDS), None)
        assert (got.ids, got.truncated) == (whole.ids[:end], end is None)
    assert len({c.ids[-1] for c in wanted if not c.truncated}) > 2
    assert any(c.truncated for c in wanted)


def test_an_eos_at_the_limit_is_no_truncation(model, wanted):
    first = wanted[0].ids[0]
    got = complete(model, replace(SAMPLING, count=1, max_tokens=1, eos_ids=frozenset([first])))
    assert (got[0].ids, got[0].truncated, got[2].truncated) == ([first], False, True)


@pytest.mark.parametrize("capture", [None, lambda step: step], ids=["plain", "replayed"])
def test_a_row_ends_with_the_token_that_completes_a_stop_string(folder, model, capture):
    tokenizer = load_tokenizer(folder)
    sampling = replace(SAMPLING, tokenizer=tokenizer, eos_ids=frozenset(), max_tokens=24)
    endless = complete(model, sampling)
    pieces = (tokenizer.decode(c.ids[at : at + 2], False) for c in endless for at in (2, 7, 15))
    stops = tuple(text for text in pieces if text.isascii())[:4]  # each takes two tokens
    got = complete(model, replace(sampling, stop_strings=stops), Plan(99, decode_rows=5), capture=capture)
    for completion, whole in zip(got, endless, strict=True):
        texts = ((end, tokenizer.decode(whole.ids[:end], False)) for end in range(1, 25))
        end = next((end for end, text in texts if any(stop in text for stop in stops)), None)
        assert (completion.ids, completion.truncated) == (whole.ids[:end], end is None)
        assert completion.logprobs == pytest.approx(whole.logprobs[:end], abs=1e-4)
    assert 2 < sum(not c.truncated for c in got) < len(got)


@pytest.mark.parametrize("stop", ["é€", "</s>", "\n\n", "e st"])
def test_stop_strings_across_bytes_and_inside_tokens(folder, stop):
    tokenizer = load_tokenizer(folder)
    ids = tokenizer.encode(f"a long while before the{stop}and after")
    sampling = Sampling(tokenizer, 1, 99, stop_strings=("never", stop))
    end = next(end for end in range(1, len(ids)) if sampling.ends_in_stop(ids[:end]))
    assert stop in tokenizer.decode(ids[:end], False) and stop not in tokenizer.decode(ids[: end - 1], False)


def test_two_tokens_in_a_row_follow_the_models_distribution(model):
    sampling, prompt, both = Sampling(None, 1500, 2, temperature=0.9, top_k=2), PROMPTS[2], adapters(model)
    drawn = [c.ids for c in complete(model, sampling, Plan(99, decode_rows=1500), [prompt], [0])]

    def choices(ids):
        values, tokens = (plain.logits(model, ids, both)[-1] / 0.9).topk(2)
        return zip(tokens.tolist(), values.softmax(-1).tolist())

    chances = {(a, b): p * q for a, p in choices(prompt) for b, q in choices([*prompt, a])}
    assert {tuple(ids) for ids in drawn} == set(chances)
    chi_square = sum((drawn.count([*pair]) - 1500 * p) ** 2 / (1500 * p) for pair, p in chances.items())
    assert chi_square < 16.3  # p = 0.001 at three degrees of freedom


def test_the_graph_logic_gives_the_same_completions(model, wanted, capsys):
    """A captured step is a closure with fixed arguments, so calling it later is what a replay does."""
    replays = []

    def capture(step):
        replays.append(0)
        index = len(replays) - 1

        def replay():
            replays[index] += 1
            step()

        return replay

    assert_same(complete(model, plan=Plan(99, decode_rows=13), capture=capture), wanted)
    assert 1 < len(replays) <= 3  # of the sizes 13, 8 and 4
    assert min(replays) > 1
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("fault", ["refuses", "does nothing", "wrong keys"])
def test_a_faulty_graph_falls_back_loudly_and_leaves_no_trace(fault, folder, wanted, capsys):
    model, captures = plain.load(folder), []

    def capture(step):
        captures.append(step)
        if fault == "refuses":
            raise RuntimeError("operation not permitted when stream is capturing")

        def with_wrong_keys():
            norm = model.layers[0].input_layernorm.neg_()
            step()
            norm.neg_()

        return with_wrong_keys if fault == "wrong keys" else lambda: None

    assert_same(complete(model, capture=capture), wanted)
    assert len(captures) == 1
    assert capsys.readouterr().err.count("warning: CUDA graphs failed") == 1


def test_running_out_of_memory_in_a_capture_is_left_to_the_memory_plan(model):
    def capture(step):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError):
        complete(model, capture=capture)


@pytest.mark.parametrize("backend", [plain.CUDA])
@pytest.mark.parametrize("nf4", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_real_graphs_pass_their_self_check(folder, backend, nf4, dtype, capsys):
    assert len(complete(plain.load(folder, backend, dtype, nf4))) == 15
    assert "CUDA graphs failed" not in capsys.readouterr().err


def test_few_graph_sizes_cover_every_batch():
    sizes = [padded_size(count, 100) for count in range(1, 101)]
    assert all(size >= count for count, size in enumerate(sizes, start=1))
    assert sorted(set(sizes)) == [4, 8, 16, 32, 64, 96, 100]
