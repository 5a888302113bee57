from html.parser import HTMLParser

from minirlhf.data.examples import Prompt
from minirlhf.data.row import Row
from minirlhf.evaluation import report, tables
from minirlhf.pages.charts import Line, line_chart
from tests.evaluation.comparisons import compare, judged, results_of

MARKUP = """</pre><script>alert(1)</script><img src=x onerror="y"> &amp; $\\bad{$"""


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def page(text="down", questions=6, **sample):
    """`text` is the model's name and all that the model, the rows and the rewards say."""
    scores = judged([text] * questions, [text, "up"] * (questions // 2), [text, "b"] * (questions // 2), 0.9)
    results = results_of({text: scores}, {text: scores}) | {"base": text}
    results["models"][text] |= {"adapter": text, "prompt_format": text}
    chat = [{"role": "user", "content": text}]
    prompts = [Prompt(Row({}, text, n + 1), chat if n % 2 else text, [1]) for n in range(questions)]
    samples = [line | sample for line in compare({text: scores}).samples(prompts)]
    return Page(report.page(results, list(tables.sections(results, "question", [])), samples))


def test_markup_stays_text_and_the_page_fetches_nothing():
    plain, hostile = page(), page(MARKUP)
    assert [(tag, list(attributes)) for tag, attributes in hostile.tags] == [
        (tag, list(attributes)) for tag, attributes in plain.tags
    ]
    assert hostile.texts.count("\n" + MARKUP) == 9  # six completions, and the three prompts that are no chats
    assert any(f"said {MARKUP}" in text for text in hostile.texts)
    assert "svg" in dict(hostile.tags) and not {"script", "link", "iframe", "img"} & set(dict(hostile.tags))


def test_invisible_characters_are_spelt_out():
    assert not any("\u202e" in text or "\0" in text for text in page("a\u202eb\0").texts)


def test_a_page_says_when_it_shows_only_some_samples(monkeypatch):
    monkeypatch.setattr(report, "MAX_QUESTIONS", 4)
    found = page(questions=10)
    assert sum(attributes.get("class") == "question" for _, attributes in found.tags) == 4
    assert any(text.startswith("4 of 10") for text in found.texts)


def test_curves_come_from_the_run_around_an_adapter(tmp_path):
    lines = ['{"step": 1, "reward": 0.5, "loss": NaN}', '{"step": 2, "reward": null}', '{"step": 3, "rew']
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    (tmp_path / "eval.jsonl").write_text('{"step": 0, "eval_reward": 0.25}\n')
    (tmp_path / "run.json").write_text('{"format_version": 1}')
    expected = line_chart("reward", [Line("training", [(1, 0.5)]), Line("held out", [(0, 0.25)])])
    for folder in ("", "best", "checkpoint-2", "finished-2", "other"):
        (tmp_path / folder).mkdir(exist_ok=True)
        assert report.training_curves(str(tmp_path / folder)) == ([] if folder == "other" else [expected])


def test_a_turn_is_shown_with_its_thinking_and_its_calls():
    call = {"function": {"name": "find", "arguments": {"city": "Tromsø"}}}
    turn = {"role": "assistant", "content": "", "reasoning_content": MARKUP, "tool_calls": [call]}
    shown = "".join(page(turns=[turn]).texts)
    assert f"thinks {MARKUP}" in shown and '"city": "Tromsø"' in shown
