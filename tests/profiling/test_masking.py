"""What counts as a secret, in each form that training code writes settings in."""

import argparse
import json
import shlex
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.masking import mask, mask_facts, mask_param, mask_words

SECRET_NAMES = """
    password db_pass MYSQL_PWD client_secret AWS_SECRET_ACCESS_KEY apiKey api-key WANDB_API_KEY
    wandb-key logger.wandb.key logger.neptune.api_token hub_token token HF_TOKEN slack_token
    accesstoken credentials authorization private_key
""".split()  # noqa: SIM905
ORDINARY_NAMES = """
    max_tokens tokenizer tokenizer_name eos_token_id pad_token bos_token key keys
    tokens_per_step sort_key label_key num_key_value_heads token_dropout flops_per_token monkey
    forward_pass password_file max_new_tokens author secretary PWD bypass token_type_ids
""".split()  # noqa: SIM905

FORMS = {
    "nested": lambda name, value: str({"a": [{"b": {name: value, "lr": 0.25}}]}),
    "json": lambda name, value: json.dumps({name: value, "lr": 0.25}, separators=(",", ":")),
    "json in json": lambda name, value: json.dumps({"a": json.dumps({name: value, "lr": 0.25})}),
    "pairs": lambda name, value: str([(name, value), ("lr", 0.25)]),
    "namespace": lambda name, value: str(argparse.Namespace(**{name: value, "lr": 0.25})),
    "yaml": lambda name, value: f"logger:\n  {name}: {value}\n  lr: 0.25",
    "flag": lambda name, value: shlex.join(["a.py", f"--{name}={value}", "--lr", "0.25"]),
    "two words": lambda name, value: shlex.join(["a.py", f"--{name}", value, "--lr", "0.25"]),
    "listed flag": lambda name, value: str(["a.py", f"--{name}={value}", "--lr", "0.25"]),
    "listed words": lambda name, value: str(["a.py", f"--{name}", value, "--lr", "0.25"]),
    "hydra": lambda name, value: f"+{name}={value},lr=0.25",
}


@pytest.mark.parametrize("form", FORMS)
def test_only_the_secret_is_masked(form):
    write = FORMS[form]
    for name in SECRET_NAMES:
        assert mask(write(name, "swordfish")) == write(name, "swordfish").replace(
            "swordfish", "***"
        )
    for name in ORDINARY_NAMES:
        assert mask(write(name, "swordfish")) == write(name, "swordfish")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "{'wandb': {'key': 'abc'}, 'sort': {'key': 'n'}}",
            "{'wandb': {'key': '***'}, 'sort': {'key': 'n'}}",
        ),
        ("{'credentials': {'u': 'a}', 'p': ['b']}, 'n': 1}", "{'credentials': ***, 'n': 1}"),
        ("{'password': 'cut off he", "{'password': '***"),
        ("Authorization: Token abc", "Authorization: Token ***"),
        ("Invalid API key: abc", "Invalid API key: ***"),
        ("the token 0123456789abcdef01 has expired", "the token *** has expired"),
        ("vendor_key=0123456789abcdef01", "vendor_key=***"),
        ("HF_TOKEN_WRITE=0123456789abcdef01", "HF_TOKEN_WRITE=***"),
        ("api_tokens=['0123456789abcdef01'], n=1", "api_tokens=***, n=1"),
        ("['wandb', 'login', '0123456789abcdef01']", "['wandb', 'login', '***']"),
        ("[{'name': 'API_KEY', 'value': 'abc'}]", "[{'name': 'API_KEY', 'value': '***'}]"),
        ("password: |\n  abc\n  def\nlr: 1", "password: |\n  ***\nlr: 1"),
        ("sent Basic dXNlcjpwYXNz", "sent Basic ***"),
        (f"rejected hf_{'a' * 34}.", "rejected ***."),
        ("['s3://me:pw@b/x?sig=abc', 'y']", "['s3://b/x?sig=***', 'y']"),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----\nx", "***\nx"),
    ],
)
def test_secrets_are_found_by_their_place_or_form(text, expected):
    assert mask(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "the token has expired, and the password is wrong",
        "KeyError: 'api_key'",
        "Basic training on sk-learn-digits-classification-large",
        "secret_len=100, n_secrets=4, env=[{'name': 'MODE', 'value': 'fast'}]",
        "['token', 'label']",
        "{'use_auth_token': True, 'hub_token': None, 'think_token': '<think>', 'token': 50256}",
        "api_key: ${oc.env:KEY}",
        "--use-auth-token --lr 0.1",
        "Connection closed by peer [127.0.0.1]:4242",
    ],
)
def test_texts_without_a_secret_stay_as_they_are(text):
    assert mask(text) == text


@given(st.sampled_from(SECRET_NAMES), st.text(" ,;=:'\"\\{}[]()\nab"))
def test_no_character_lets_a_part_of_a_secret_through(name, middle):
    value = f"QQ{middle}QQ"
    for form in ("nested", "json", "namespace", "listed flag", "listed words"):
        masked = mask(FORMS[form](name, value))
        assert ("QQ" in masked, "0.25" in masked) == (False, True)
    assert mask_param(name, value) == "***"
    words = [
        f"--{name}",
        value,
        f"--{name}={value}",
        f"++{name}={value}",
        f"--param={name}={value}",
    ]
    expected = [word.replace(value, "***") for word in words]
    assert mask_words(words) == mask_words(expected) == expected


def test_a_secret_param_is_masked_where_other_facts_quote_it():
    facts = {"params": {"a": "{'api_key': 'hunter2'}", "b": "hunter2"}, "error": "no hunter2"}
    assert mask_facts(facts) == {
        "params": {"a": "{'api_key': '***'}", "b": "***"},
        "error": "no ***",
    }


def test_a_plain_word_is_masked_only_under_the_name_that_makes_it_suspect():
    params = {"auth": "disabled", "amp": "disabled", "wandb": "{'key': 'abc'}"}
    assert mask_facts({"params": params})["params"] == {
        "auth": "***",
        "amp": "disabled",
        "wandb": "{'key': '***'}",
    }


def test_an_error_does_not_quote_the_processs_secrets(monkeypatch):
    monkeypatch.setenv("NEPTUNE_API_TOKEN", "first-one")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "refused")
    monkeypatch.setattr(sys, "argv", ["train.py", "--wandb-key", "second-one"])
    assert describe_error(ValueError("refused first-one, second-one")) == "refused ***, ***"


def test_a_secret_is_masked_before_an_error_is_cut():
    assert "hf_" not in describe_error(ValueError(f"{'x' * 280} hf_{'a' * 34}"))
