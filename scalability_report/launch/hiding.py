"""Keep secrets out of a study's scripts. A script names a variable, and its launch supplies it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from scalability_profiling.shared.masking import find_secrets, known_secrets, mask_param, mask_words

_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?\s*['"\\]?([A-Za-z_]\w*)""")
# The shell would give such a value a meaning, so it is not the secret itself.
_EXPANDS = {
    "": re.compile(r"""[$`\\'"]|^[~\[{]"""),
    '"': re.compile(r'[$`\\"]'),
    "'": re.compile("'"),
}
_UNQUOTED_WORD = re.compile(r"[^\s;|&<>()]*")


class Hider:
    """Writes shell text without its secrets, and collects them in `variables`."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self._known = known_secrets()

    def quote(self, words: Sequence[str]) -> list[str]:
        """Quote each word as `shlex.quote` does, with a variable in place of a secret."""
        quoted = []
        for word, masked in zip(words, mask_words(words, self._known), strict=True):
            name, equals, value = word.partition("=")
            if word == masked:
                quoted.append(shlex.quote(word))
            elif equals and masked.startswith(name + equals):
                quoted.append(f'{shlex.quote(name)}="{self._variable(value)}"')
            else:
                quoted.append(f'"{self._variable(word)}"')
        return quoted

    def assignment(self, name: str, value: str) -> str:
        """Return `name=value` as shell code."""
        if mask_param(name, value, self._known) == value:
            return f"{name}={shlex.quote(value)}"
        return f'{name}="{self._variable(value)}"'

    def script(self, text: str) -> str:
        """Put variables in place of the literal secrets in the user's own shell code.

        Comments, here-documents and texts that span lines are left as they are, since a variable
        might not be expanded there.
        """
        lines, quote, document_end = [], "", None
        for line in text.split("\n"):
            if document_end is not None:
                document_end = None if line.strip() == document_end else document_end
                lines.append(line)
            else:
                lines.append(line if quote else self._line(line))
                quote = _open_quote(line, quote).strip("#")
                if document := _HERE_DOCUMENT.search(line):
                    document_end = document[1]
        return "\n".join(lines)

    def _line(self, line: str) -> str:
        for start, end in reversed(find_secrets(line, self._known)):
            quote, value = _open_quote(line[:start]), line[start:end]
            if not quote:
                value = _UNQUOTED_WORD.findall(value)[0]
            if quote == "#" or not value or _EXPANDS[quote].search(value):
                continue
            variable = self._variable(value)
            expansion = variable if quote == '"' else f'{quote}"{variable}"{quote}'
            line = line[:start] + expansion + line[start + len(value) :]
        return line

    def _variable(self, value: str) -> str:
        """Return the expansion that gives `value`. Without the variable, the script stops there."""
        name = f"SCALABILITY_SECRET_{len(self.variables) + 1}"
        self.variables[name] = value
        return f"${{{name}?is set by scalability study and must be passed on to the job}}"


def _open_quote(text: str, quote: str = "") -> str:
    """Return the quote that is open after a line of shell code: ', ", "" or # for a comment."""
    escaped = False
    for before, character in zip(" " + text, text, strict=False):
        if escaped:
            escaped = False
        elif character == "\\" and quote != "'":
            escaped = True
        elif character == quote:
            quote = ""
        elif not quote and character in "'\"":
            quote = character
        elif not quote and character == "#" and before.isspace():
            return "#"
    return quote
