"""How calls are made, and what the model is told when they fail."""

import asyncio
import enum
import json
import signal
import sys
import threading
from typing import Any, Literal

import pytest

from minirlhf.config import GenerateConfig
from minirlhf.data.rows import as_rows
from minirlhf.errors import UserError
from minirlhf.sampling.request import Asked, Request
from minirlhf.sampling.settings import Sampling
from minirlhf.turns.episodes import load_turns
from tests.turns.scripts import add, model_format, play, results, tagged

ADD = tagged("add", '{"a": 1, "b": 2}')


def returning(value):
    def tool() -> str:
        """Gives a fixed value."""
        return value() if callable(value) else value

    return tool


@pytest.mark.parametrize("threads", [0, 4])
@pytest.mark.slow
def test_every_failure_goes_back_to_the_model_and_is_counted(threads):
    never = threading.Event()

    async def slow() -> str:
        """Never answers."""
        await asyncio.sleep(600)

    async def leave() -> str:
        """Exits."""
        sys.exit(3)

    tools = [add, slow, leave, returning(lambda: never.wait(600))]
    turns = load_turns(GenerateConfig(tools=tools, tool_timeout=0.5, tool_threads=threads))
    calls = [
        "<tool_call>{oops",
        tagged("sub"),
        tagged("add", '{"c": 1}'),
        *map(tagged, ("leave", "slow", "tool")),
    ]
    outcomes = play([[call, ADD, "3"] for call in calls], turns=turns)
    never.set()
    wanted = ["not valid JSON", "Tool sub not found.", "unexpected keyword argument 'c'", "SystemExit: 3"]
    for outcome, words in zip(outcomes, [*wanted, "within 0.5 seconds", "within 0.5 seconds"], strict=True):
        assert results(outcome)[0].startswith("{'error': ") and words in results(outcome)[0]
        assert words in model_format("plain").tokenizer.decode(outcome.completion_ids)
        assert results(outcome)[1] == outcome.text == "3"
    assert turns.metrics([outcome.episode.transcript for outcome in outcomes]) == {
        "tools/call_frequency": 2,
        "tools/failure_frequency": 6 / 12,
        "tools/malformed": 1 / 12,
        "tools/unknown": 1 / 12,
        "tools/raised": 2 / 12,
        "tools/timed_out": 2 / 12,
        "turns": 3,
    }


@pytest.mark.parametrize(("good", "warns"), [(0, True), (2, False)])
def test_the_run_says_so_if_nearly_every_call_fails(good, warns, capsys):
    turns = load_turns(GenerateConfig(tools=[add]))
    outcomes = play([[ADD, ""]] * good + [[tagged("sum"), ""]] * 9, turns=turns)
    turns.metrics([outcome.episode.transcript for outcome in outcomes])
    assert (
        "tool calls failed, most often with \"{'error': 'Tool sum not" in capsys.readouterr().err
    ) == warns


def test_the_rows_sync_tools_run_at_one_time():
    barrier = threading.Barrier(6)
    outcomes = play([[tagged("tool"), ""]] * 6, tools=[returning(lambda: barrier.wait(60))])
    assert sorted(results(outcome)[0] for outcome in outcomes) == list("012345")


def test_a_turns_async_calls_run_together_and_their_results_keep_the_calls_order():
    events = {}

    async def relay(number: int) -> int:
        """Ends only after the next one has."""
        if number < 2:
            await events.setdefault(number + 1, asyncio.Event()).wait()
        events.setdefault(number, asyncio.Event()).set()
        return number

    turn = "".join(tagged("relay", f'{{"number": {number}}}') for number in range(3))
    assert results(play([[turn + ADD, ""]], tools=[relay, add])[0]) == ["0", "1", "2", "3"]


def test_with_no_threads_a_tool_may_use_signals():
    def set_handler():
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return "fine"

    script, tools = [[tagged("tool"), ""]], [returning(set_handler)]
    assert results(play(script, tools=tools, tool_threads=0)[0]) == ["fine"]
    assert "main thread" in results(play(script, tools=tools)[0])[0]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "None"),
        (["a", "b"], "['a', 'b']"),
        ([{"type": "text", "text": "a"}] * 2, "aa"),
        ("\ud800", "?"),
    ],
    ids=["none", "strings", "blocks", "surrogate"],
)
def test_a_result_becomes_text(value, text):
    assert results(play([[tagged("tool"), ""]], tools=[returning(value)])[0]) == [text]


def test_an_image_in_a_result_is_refused_not_dropped():
    with pytest.raises(UserError, match="returned an image"):
        play([[tagged("tool"), ""]], tools=[returning([{"type": "image", "image": None}])])


class Size(enum.Enum):
    SMALL = "s"


def argument_from(hint, call, model):
    def take(x: hint) -> str:
        """Takes one."""
        return repr(x)

    (outcome,) = play([[call, ""]], model=model, tools=[take])
    return results(outcome)[0]


@pytest.mark.parametrize(
    ("hint", "written", "taken"),
    [
        (int, '"3"', 3),
        (str, '"007"', "007"),
        (str, "7", "7"),
        (float, "3", 3),
        (int | float, '"2.5"', 2.5),
        (int | str, '"3"', "3"),
        (int | None, '"null"', None),
        (bool, '"false"', False),
        (list[int] | None, '["1", 2]', [1, 2]),
        (list[int], '"[1]"', [1]),
        (tuple[int, str], '[1, "a"]', (1, "a")),
        (Literal[1, 2], '"2"', 2),
        (Size, '"s"', Size.SMALL),
    ],
)
def test_a_json_argument_follows_its_hint(hint, written, taken):
    assert argument_from(hint, tagged("take", f'{{"x": {written}}}'), "plain") == repr(taken)


@pytest.mark.parametrize(
    ("hint", "written", "taken"),
    [
        (str, "true", "true"),
        (str, '"a"', '"a"'),
        (str, " a\n", " a\n"),
        (int | str, "00501", "00501"),
        (int | str, "501", 501),
        (str | None, "None", None),
        (bool, "True", True),
        (list[str] | str, "['a']", ["a"]),
        (Any, '{"a": null}', {"a": None}),
    ],
)
def test_an_xml_argument_follows_its_hint(hint, written, taken):
    call = f"<tool_call>\n<function=take>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert argument_from(hint, call, "qwen3_5_nothink") == repr(taken)


def test_an_argument_that_cannot_follow_its_hint_gets_an_error():
    assert argument_from(int, tagged("take", '{"x": "many"}'), "plain").startswith("{'error': 'Argument x: ")


@pytest.mark.parametrize("size", [300, 10**8])
def test_a_result_over_the_limit_cuts_the_episode_off(size):
    (outcome,) = play([[tagged("tool"), "Unsaid."]], tools=[returning("x" * size)], limit=200)
    assert outcome.truncated and all(outcome.mask)
    assert [message["role"] for message in outcome.episode.transcript.messages] == ["assistant"]
    assert len(results(outcome)[0]) < 1000


def test_a_turn_that_the_limit_cuts_off_reaches_the_rewards():
    (outcome,) = play([[ADD, "y" * 500]], tools=[add], limit=200)
    assert outcome.truncated and set(outcome.text) == {"y"}
    assert outcome.episode.transcript.messages[-1] == {"role": "assistant", "content": outcome.text}


@pytest.mark.parametrize("most", [0, 2])
def test_at_the_most_iterations_the_last_turns_calls_do_not_run(most):
    (outcome,) = play([[ADD] * 9], tools=[add], max_tool_calling_iterations=most)
    assert results(outcome) == ["3"] * most and len(outcome.episode.transcript.messages) == 2 * most + 1


def test_a_turn_ends_at_the_samplers_end_tokens_which_the_tools_config_may_lack():
    config, format = GenerateConfig(tools=[add]), model_format("plain")
    turns, tokenizer = load_turns(config), format.tokenizer
    (prompt,) = turns.encode(as_rows([{"prompt": "Hi"}]), format, config)
    own_end = tokenizer.encode("#")[-1]
    sampling = Sampling(tokenizer, 2, 99, eos_ids=frozenset([own_end]))
    request = Request(format, sampling, [Asked(prompt, 0)], [])
    request.start_episodes(turns, None)
    usual, own = request.conversations
    reply = usual.respond([*tokenizer.encode(ADD), tokenizer.eos_id], 999).result()
    assert own.respond([*tokenizer.encode(ADD), own_end], 999).result() == reply


def test_a_conversation_goes_on_from_its_saved_state():
    config, format = GenerateConfig(tools=[add], max_tool_calling_iterations=2), model_format("plain")
    turns = load_turns(config)
    prompts = turns.encode(as_rows([{"prompt": "Hi"}]), format, config)
    turn = [*format.tokenizer.encode(ADD), format.tokenizer.eos_id]
    unbroken, resumed = turns.start(format, prompts, [0], 2)
    unbroken.respond(turn, 999).result()
    resumed.restore(json.loads(json.dumps(unbroken.state())))
    resumed.restart()  # as before the engine's first attempt
    for conversation in (unbroken, resumed):
        assert conversation.respond(turn, 999).result().ids and conversation.respond(turn, 999) is None
    assert resumed.state() == unbroken.state()


def test_a_control_replaces_results():
    outcomes = play([[ADD, ADD, ""]] * 2, tools=[add], replace_result=lambda *given: repr(given))
    assert results(outcomes[1]) == ["(1, 0, '3')", "(1, 1, '3')"]


def test_two_tools_of_one_name_are_refused():
    with pytest.raises(UserError, match="Two tools are named 'tool'"):
        load_turns(GenerateConfig(tools=[returning(1), returning(2)]))


def test_failures_are_gathered_over_batches_too_small_to_judge_by(capsys):
    turns = load_turns(GenerateConfig(tools=[add]))
    for warns in (False, True):
        outcomes = play([[tagged("sum"), ""]] * 4, turns=turns)
        turns.metrics([outcome.episode.transcript for outcome in outcomes])
        assert ("8 of 8 tool calls failed" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(("call", "batches"), [(tagged("tool"), 2), (tagged("absent"), 13)])
def test_a_run_whose_every_call_fails_stops(call, batches):
    turns = load_turns(GenerateConfig(tools=[returning(lambda: 1 / 0)]))
    transcripts = [outcome.episode.transcript for outcome in play([[call, ""]] * 8, turns=turns)]
    for _ in range(batches - 1):
        turns.metrics(transcripts)
    with pytest.raises(UserError, match=f"No call of the last {8 * batches} has worked"):
        turns.metrics(transcripts)


class Unprintable:
    def __str__(self):
        raise GeneratorExit


def test_any_exception_costs_one_call():
    async def cancelled() -> str:
        """Is cancelled."""
        raise asyncio.CancelledError

    async def leave():
        sys.exit(2)

    async def parent() -> str:
        """Has a task that exits."""
        await asyncio.gather(leave())

    async def fine() -> str:
        """Works."""
        return "fine"

    script = [*map(tagged, ("cancelled", "parent", "tool", "fine")), ""]
    (outcome,) = play([script], tools=[cancelled, parent, returning(Unprintable()), fine])
    assert outcome.episode.transcript.failures == ["raised", "raised", "raised", None]


@pytest.mark.slow
def test_an_async_tool_that_blocks_its_loop_costs_no_later_call():
    released = threading.Event()

    async def work(blocks: bool) -> str:
        """May block."""
        return released.wait(600) if blocks else "fine"

    script = [*(tagged("work", f'{{"blocks": {word}}}') for word in ("true", "false", "false")), ""]
    (outcome,) = play([script], tools=[work], tool_timeout=0.3)
    released.set()
    assert outcome.episode.transcript.failures == ["timed_out", None, None]
