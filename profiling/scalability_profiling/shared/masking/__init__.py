"""The one place that decides what a secret is, and hides it. See docs/secrets.md."""

from scalability_profiling.shared.masking.known import known_secrets, remember_secrets
from scalability_profiling.shared.masking.names import holds_random_word
from scalability_profiling.shared.masking.records import mask_facts, mask_param, mask_words
from scalability_profiling.shared.masking.text import find_secrets, mask, redact

__all__ = [
    "find_secrets",
    "holds_random_word",
    "known_secrets",
    "mask",
    "mask_facts",
    "mask_param",
    "mask_words",
    "redact",
    "remember_secrets",
]
