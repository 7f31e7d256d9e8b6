"""Programs written against a release keep working. `interface.json` only ever grows."""

import json
import re
from pathlib import Path

import pytest

from tests.released import interface

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())


def accepts_the_same_calls(before, now):
    """Whether parameters were only added, each with a default and after those given by position."""
    # No caller can use the name of *args or **kwargs.
    before, now = ([re.sub(r"^\w+ VAR_", " VAR_", one) for one in side] for side in (before, now))
    by_position = [one for one in before if " POSITIONAL" in one]
    is_optional = ["=" in one or " VAR_" in one for one in now if one not in before]
    return set(before) <= set(now) and now[: len(by_position)] == by_position and all(is_optional)


def test_every_released_name_is_there_and_accepts_the_same_calls():
    today = interface.names()
    assert sorted(RELEASED["names"].keys() - today.keys()) == []
    changed = {
        name: today[name]
        for name, before in RELEASED["names"].items()
        # The detector replaces these two while it is off, and only `with` calls them.
        if before is not None
        and not name.endswith(("__enter__", "__exit__"))
        and not accepts_the_same_calls(before, today[name] or [])
    }
    assert changed == {}


@pytest.mark.parametrize("part", ["flags", "keys"])
def test_every_released_flag_and_key_is_there(part):
    today = getattr(interface, part)()
    gone = {name: set(listed) - set(today.get(name, ())) for name, listed in RELEASED[part].items()}
    assert {name: missing for name, missing in gone.items() if missing} == {}
