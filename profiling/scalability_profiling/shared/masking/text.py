"""Find the secrets in a text: a printed config, a command line or an error's message."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from scalability_profiling.shared.masking.names import could_be_secret, is_secret, looks_random

MASK = "***"

#: Where a secret starts and ends in a text.
Span = tuple[int, int]

# A database's password may hold a slash. Digits before one are a web server's port.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:@\[]*:(?!\d*/)\S*@|[^/\s]*@)")
_QUERY_SECRET = re.compile(
    r"(?i)([?&;][\w-]*(?:password|pwd|token|secret|sig|signature|api[_-]?key)=)[^&;\s]*"
)
_SELF_EVIDENT = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|(?:github_pat|wandb_v1)_\w{30,}"
    r"|(?:glpat|xox[abprs])-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b"
    r"|sk-(?=[\w-]{0,200}[A-Za-z0-9]{16})[\w-]{32,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?:(?<=\bBasic )(?![A-Za-z][a-z-]*(?![\w+/=]))|(?<=\bBearer ))[\w+/=.~-]{8,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)"
)
# A quote has backslashes before it where one printed text holds another.
_QUOTE = r"""\\{0,3}['"]"""
_NAME = re.compile(
    r"(?<![\w.-])(?P<name>(?i:(?:api|access|private|license) (?=key))?[\w.-]{1,200})"
    rf"(?:(?P<closed>{_QUOTE})?(?:(?P<assigns>[ \t]*(?:=|:(?!//))[ \t]*)|(?P<lists>,\s*))"
    r"|[ \t]+(?:is )?)"
)
_OPENING_QUOTE = re.compile(rf"b?({_QUOTE})")
_SCHEME = re.compile(r"(?:Basic|Bearer|Token) +")
_YAML_BLOCK = re.compile(r"[|>][+-]?\n( +)(.*(?:\n\1.*)*)")
# It ends at a space, or where the next setting starts.
_BARE_VALUE = re.compile(r"""(?:(?![,;&][\w.+-]{1,200}=|,['"]|\\n)\S)*""")
_BRACKET_OR_STRING = re.compile(r"""[\[\](){}]|'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*\"""")


def redact(text: str) -> str:
    """Remove the credentials from every URI in a text. What is left still names the store."""
    return _QUERY_SECRET.sub(rf"\1{MASK}", _USER_INFO.sub("", text))


def mask(text: str, known: Collection[str] = (), name: str = "") -> str:
    """Replace each secret with `***`. Values in `known` are masked wherever they stand.

    `name` is that of the setting whose value the text is.
    """
    text = _USER_INFO.sub("", text)
    parts, done = [], 0
    for start, end in find_secrets(text, known, name):
        parts += [text[done:start], MASK]
        done = end
    return "".join([*parts, text[done:]])


def find_secrets(text: str, known: Collection[str] = (), name: str = "") -> list[Span]:
    """Return where the secrets are, in order and without overlaps."""
    spans = [*_named_values(text, name), *(m.span() for m in _SELF_EVIDENT.finditer(text))]
    spans += [(match.start(), match.end() - 1) for match in _USER_INFO.finditer(text)]
    for match in _QUERY_SECRET.finditer(text):
        spans.append((match.end(1), match.start() + len(match[0].rstrip("'\",)]}"))))
    for value in known:
        if value in text:
            spans += [match.span() for match in re.finditer(re.escape(value), text)]
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged


def _named_values(text: str, parent: str) -> Iterator[Span]:
    """Find the values in `name=value`, `'name': value`, `--name value` and `'name', 'value'`."""
    position, stated_name = 0, ""
    while match := _NAME.search(text, position):
        position = match.end()
        name = match["name"]
        if name == "key":  # It takes its meaning from the table that it is in.
            name = f"{parent}.key"
        elif name == "name" and match["assigns"]:  # As in [{"name": "API_KEY", "value": ...}].
            stated_name = text[slice(*_value_after(match))]
        elif name == "value":
            name, stated_name = stated_name, ""
        elif text.startswith(("{", "\n"), position):
            parent = name
        if not could_be_secret(name):
            continue
        start, end = _value_after(match)
        value = text[start:end]
        is_flag = name.startswith("-") and not value.startswith("--")
        is_pair = match["closed"] and text.endswith(("('", '("'), 0, match.start())
        # In a sentence, such as "the token has expired", the next word is seldom the value.
        if (match["assigns"] or is_flag or is_pair or looks_random(value)) and is_secret(
            name, value
        ):
            yield start, end
            position = max(position, end)


def _value_after(name: re.Match[str]) -> Span:
    """Return the value that follows a name, without its quotes. It may have been cut off."""
    text, start = name.string, name.end()
    if quote := _OPENING_QUOTE.match(text, start):
        return quote.end(), _closing(text, quote.end(), quote[1])
    if text.startswith(("[", "(", "{"), start):
        return start, _closing_bracket(text, start)
    if block := _YAML_BLOCK.match(text, start):
        return block.span(2)
    if scheme := _SCHEME.match(text, start):
        start = scheme.end()
    before = text[name.start() - 1 : name.start()]
    if before in ("'", '"') and name["assigns"] and not name["closed"]:
        return start, _closing(text, start, before)  # As in '--password=two words'.
    bare = _BARE_VALUE.match(text, start)
    assert bare is not None
    if bare[0].startswith("${"):
        return start, _closing_bracket(text, start + 1)
    return start, start + len(bare[0].rstrip("'\",;)]}"))


def _closing(text: str, start: int, quote: str) -> int:
    """Return where a quoted string ends, or the end of the text if it is never closed."""
    position = start
    while position < len(text) and not text.startswith(quote, position):
        position += 2 if text[position] == "\\" else 1
    return min(position, len(text))


def _closing_bracket(text: str, start: int) -> int:
    """Return the position after the bracket that closes the one at `start`, or the text's end."""
    depth = 0
    for part in _BRACKET_OR_STRING.finditer(text, start):
        if part[0] in ("[", "(", "{"):
            depth += 1
        elif part[0] in ("]", ")", "}"):
            depth -= 1
            if depth == 0:
                return part.end()
    return len(text)
