"""GPU models whose meters cover more than one GPU, recognised by name.

A recording stores each GPU's name, so the recorder and the analysis can both ask here.
"""

from __future__ import annotations

import re

#: The PCI device ids of the MI250X and of the MI250X/MI250. The MI210, with one die, is 0x740f.
TWO_DIE_DEVICE_IDS = ("0x7408", "0x740c")
#: What AMD's own list of names calls such a card.
TWO_DIE_MODEL = "AMD Instinct MI250X/MI250"

# The name depends on its source: "AMD Instinct MI250X" from ROCm's list, "AMD INSTINCT MI200 (MCM)
# OAM LC" from the board, "Aldebaran/MI200 [Instinct MI250X]" from the PCI database, or the bare id.
_TWO_DIES = re.compile("|".join(("MI250", "MI200", *TWO_DIE_DEVICE_IDS)), re.IGNORECASE)
# The PCI database calls this one "Aldebaran/MI200 [Instinct MI210]".
_ONE_DIE = re.compile("MI210", re.IGNORECASE)
_SUPERCHIP = re.compile(r"\b(GH200|GB200|GB300)")


def has_two_dies(model: str | None) -> bool:
    """Whether this is a die of an AMD MI250 or MI250X card.

    Each of a card's two dies is a GPU of its own to the driver and to torch. The first reports the
    power and energy of the whole card, and the second reports 0 or nothing.
    """
    return bool(model and _TWO_DIES.search(model) and not _ONE_DIE.search(model))


def is_superchip(model: str | None) -> bool:
    """Whether this NVIDIA GPU shares a module with a Grace CPU.

    On a GH200, NVML's energy counter covers the whole module, with the CPU and its memory, while
    the power reading is the GPU's alone. Its successors have the same module meter, and are
    treated alike: their power is right whatever their counter covers.
    """
    return bool(model and _SUPERCHIP.search(model))
