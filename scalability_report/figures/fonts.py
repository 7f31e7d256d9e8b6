"""Find fonts for the characters in users' names. Figures and the PDF use the same ones."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

BUNDLED_FAMILY = "DejaVu Sans"
BUNDLED_FOLDER = Path(matplotlib.get_data_path(), "fonts", "ttf")
#: How many of the missing characters the warning names.
_MAX_NAMED = 8


@dataclass(frozen=True)
class Fonts:
    """The font families that a report uses, in order of preference, and their folders."""

    families: tuple[str, ...] = (BUNDLED_FAMILY,)
    folders: tuple[Path, ...] = (BUNDLED_FOLDER,)
    #: The characters that no installed font has.
    missing: str = ""

    @property
    def warning(self) -> str | None:
        if not self.missing:
            return None
        shown = ", ".join(f"{c} (U+{ord(c):04X})" for c in self.missing[:_MAX_NAMED])
        more = (
            f" and {len(self.missing) - _MAX_NAMED} more" if len(self.missing) > _MAX_NAMED else ""
        )
        return (
            f"No installed font has a glyph for {shown}{more}, so figures and the PDF show a box "
            "instead. Install a font that covers the script, such as Noto."
        )


def choose_fonts(texts: Iterable[str]) -> Fonts:
    """Return the bundled font, and the installed ones that have characters which it lacks."""
    needed = {c for text in texts for c in text if not c.isascii() and _is_drawn(c)}
    needed -= _covered(BUNDLED_FOLDER / "DejaVuSans.ttf", needed)
    families, folders = [BUNDLED_FAMILY], [BUNDLED_FOLDER]
    # Ask the system, because matplotlib's cached list lacks fonts that were installed later.
    for path in map(
        Path, sorted(font_manager.findSystemFonts(), key=_plain_first) if needed else []
    ):
        if found := _covered(path, needed):
            try:
                font_manager.fontManager.addfont(path)
            except (OSError, RuntimeError, NotImplementedError):
                continue  # Such as a colour bitmap font.
            families.append(FT2Font(str(path)).family_name)
            folders.append(path.parent)
            needed -= found
    return Fonts(tuple(families), tuple(dict.fromkeys(folders)), "".join(sorted(needed)))


def _is_drawn(character: str) -> bool:
    """Return whether a character needs a glyph. Format marks and variation selectors do not."""
    return unicodedata.category(character) != "Cf" and not "\ufe00" <= character <= "\ufe0f"


def _plain_first(path: str) -> tuple[bool, str]:
    return any(word in path.lower() for word in ("bold", "italic", "oblique", "light")), path


def _covered(path: Path, characters: set[str]) -> set[str]:
    """Return those of the characters that the font at `path` has a glyph for."""
    if not characters or "lastresort" in path.name.lower():
        return set()
    try:
        font = FT2Font(str(path))
    except (OSError, RuntimeError):
        return set()
    return {character for character in characters if font.get_char_index(ord(character))}
