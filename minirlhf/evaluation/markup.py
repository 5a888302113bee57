"""The page's elements. Every one is made by `tag`, which escapes whatever is not itself an element."""

import html
import re

# Control codes, and the marks that reverse the text after them.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Html(str):
    """Markup that we wrote."""


def _escaped(text: str) -> str:
    return text if isinstance(text, Html) else html.escape(_INVISIBLE.sub(lambda m: ascii(m[0])[1:-1], text))


def tag(name: str, *children: str, **attributes: str) -> Html:
    opening = name + "".join(f' {key.rstrip("_")}="{_escaped(value)}"' for key, value in attributes.items())
    return Html(f"<{opening}>" + ("" if name == "img" else f"{''.join(map(_escaped, children))}</{name}>"))


def note(text: str) -> Html:
    return tag("p", text, class_="note")
