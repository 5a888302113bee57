"""Parses a YAML or JSON config into keys, values and line numbers.

PyYAML's BaseLoader leaves every scalar as text. YAML's own guesses would make `12:00:00` 43200 and `no`
false, whatever the key.
"""

import re
from typing import Any

import yaml

from minirlhf.errors import UserError
from minirlhf.files import MAX_DEPTH, read_text, without_fence

MAX_CONFIG_BYTES = 256 << 10
MAX_VALUES = 10_000  # with every alias written out

_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map|python/tuple)")
_FREE_TEXT = ("_template", "prompt", "reward_pattern", "stop_strings")  # how such keys end
_TEXT_AS_COMMENT = re.compile(r" +(#(?! +\w).*)")  # an ordinary comment has a space, and then a word


def read_entries(path: str) -> list[tuple[str, Any, int]]:
    """Returns each key with its value and its line."""
    text = without_fence(read_text(path, MAX_CONFIG_BYTES))
    as_json = re.sub(r"(?m)^[ \t]*//.*", "", text)  # the comment lines that editors allow
    if as_json.lstrip().startswith("{"):
        text = as_json.replace("\t", " ")  # but for its tabs, JSON is YAML
    root, values = parse(text, path)
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings. Each line needs a key, a colon, a space and a value.")
    for key, node in root.value:
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            is_unquoted = isinstance(item, yaml.ScalarNode) and not item.style
            comment = is_unquoted and _TEXT_AS_COMMENT.match(text, item.end_mark.index)
            if comment and key.value.endswith(_FREE_TEXT):
                cause = f"YAML reads the # in {key.value} as a comment, and so drops {comment[1][:40]!r}."
                raise _error(path, item, f"{cause} Put the text in 'quotes'.")
    return [
        (key, value, node.start_mark.line + 1) for (key, value), (node, _) in zip(values.items(), root.value)
    ]


def parse(text: str, path: str) -> tuple[Any, Any]:
    """Returns the tree of YAML's nodes, and the texts, lists and dicts that it stands for."""
    try:
        roots = [root for root in yaml.compose_all(text, yaml.BaseLoader) if root.value != ""]
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark if "scanning" in (error.context or "") else error.problem_mark
        remedy = "Write 'key: value' with spaces, not tabs, and put text with : # { [ * or \\ in 'quotes'."
        if "\N{NO-BREAK SPACE}" in text:
            remedy = "The file has no-break spaces, as text from a web page does. Use plain spaces."
        cause = f"YAML: {error.problem}. {remedy}"
        if path.lower().endswith(".json"):
            cause = f"JSON: {error.problem}."
        raise UserError(f"{path} line {mark.line + 1 if mark else 1}: not valid {cause}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{path} line {line} holds a control character. Remove it.") from None
    except RecursionError:
        raise UserError(f"{path}: values are nested over {MAX_DEPTH} deep. A config is flat.") from None
    except (ValueError, OverflowError):  # PyYAML passes \U escapes to chr() unchecked
        raise UserError(f"{path}: not valid YAML: an escape is out of range.") from None
    if roots[1:]:
        raise _error(path, roots[1], "a second YAML document starts here. Remove the '---'.")
    return (roots[0], _value(roots[0], path, [])) if roots else (None, None)


def _value(node: Any, path: str, visited: list[Any], depth: int = 0) -> Any:
    visited.append(node)  # an alias counts each time, so a few lines cannot grow into gigabytes
    if len(visited) > MAX_VALUES:
        raise _error(path, node, f"over {MAX_VALUES:,} values, counting what aliases repeat. Shorten it.")
    if depth > MAX_DEPTH:
        raise _error(path, node, f"values are nested over {MAX_DEPTH} deep. A config is flat.")
    if not _PLAIN_TAGS.fullmatch(node.tag):
        raise _error(path, node, f"the YAML tag {node.tag} is not supported. Write a plain value.")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, path, visited, depth + 1) for item in node.value]
    if isinstance(node, yaml.ScalarNode):  # PyYAML leaves an escaped emoji as two surrogates
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return None if text in _NULLS and not node.style else text
    values = {}
    lines: dict[str, int] = {}
    for name, item in node.value:
        key = _value(name, path, visited, depth + 1)
        if not isinstance(key, str):
            raise _error(path, name, "a key must be a plain name. If this is text, put it in quotes.")
        if key in lines:
            raise _error(path, name, f"{key} is already set on line {lines[key]}. Keep one.")
        lines[key] = name.start_mark.line + 1
        values[key] = _value(item, path, visited, depth + 1)
    return values


def _error(path: str, node: Any, message: str) -> UserError:
    return UserError(f"{path} line {node.start_mark.line + 1}: {message}")
