"""Tell from a setting's name and value whether it is a secret."""

from __future__ import annotations

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SERVICES = (
    "wandb|comet|neptune|clearml|mlflow|hf|huggingface|openai|anthropic|aws|azure|gcp|kaggle"
    "|github|gitlab|slack"
)
# The patterns below read a name as lower-case words joined by "_", without its digits.
_ALWAYS = re.compile(
    r"passw(or)?d|passphrase|secrets?(_|key|$)|credentials?(_|$)|api_?keys?(_|$)"
    r"|(^|_)(auth|authorization|cookie|webhook(_url)?|connection_string)$|_pwd?$|^pw$"
    r"|(^|(^|_)(db|smtp|ftp|user|admin|proxy|redis|mysql)_)pass$"
    r"|(^|_)(access|auth|api|hf|hub|session|tracking|refresh|bearer)_?token$"
    r"|(^|_)(access|auth|private|license|ssh|encryption|signing|account|client|app|master"
    rf"|storage|subscription|{_SERVICES})_?key(_id)?$"
)
_ABOUT_A_SECRET = re.compile(r"_(file|path|dir|directory|len|length|size|count|py)$|^(n|num)_")
_TOKEN = re.compile(r"(^|_)token$")
_MODELS_TOKEN = re.compile(
    r"(^|_)(pad|padding|eos|bos|eot|eod|eom|sos|unk|sep|cls|class|mask|blank|start|end|stop"
    r"|special|image|video|audio|prefix|suffix|middle|placeholder|initializer|delimiter|sentinel"
    r"|instance|pooling|per|first|last|next|max|min|num|n|new)_token$"
)
_IF_RANDOM = re.compile(r"(^|_)(keys?|tokens?|login)(_|$)")

#: A switch, an unset value, or a reference to a variable, as in Hydra's `${oc.env:TOKEN}`.
_NO_VALUE = re.compile(r"(?i)|none|null|true|false|\*\*\*|\[\]|\{\}|\$\{[^{},]*\}")
#: Such as `<|im_end|>`, `[PAD]` or a token's number.
_IN_A_VOCABULARY = re.compile(r"<[^<>]*>|\[[A-Z_]+\]|-?[\d.]{1,6}")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]*")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{16}|[0-9a-f]{8}-[0-9a-f]{4}-")


def could_be_secret(name: str) -> bool:
    """Return whether some value would be a secret under this name."""
    words = _words(name)
    return any(pattern.search(words) for pattern in (_ALWAYS, _TOKEN, _IF_RANDOM))


def is_secret(name: str, value: str) -> bool:
    """Return whether a setting holds a secret.

    `name` may be a flag, a variable or a path such as `logger.neptune.api_token`.

    In training code "token" and "key" are everyday words. A token counts unless it is a model's,
    and a key only if it is a service's or its value looks random.
    """
    words = _words(name)
    if _NO_VALUE.fullmatch(value) or _ABOUT_A_SECRET.search(words):
        return False
    if _ALWAYS.search(words):
        return True
    if _TOKEN.search(words):
        return not (_MODELS_TOKEN.search(words) or _IN_A_VOCABULARY.fullmatch(value))
    return bool(_IF_RANDOM.search(words)) and holds_random_word(value)


def holds_random_word(text: str) -> bool:
    """Return whether any word in the text looks like a generated key."""
    return any(map(looks_random, re.findall(r"[\w+/=.-]+", text)))


def looks_random(value: str) -> bool:
    """Return whether a word mixes letters and digits, and has a long run of them or a UUID."""
    return bool(_RANDOM.fullmatch(value) and _LONG_RUN.search(value))


def _words(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()
