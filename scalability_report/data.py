"""The name by which itwinai's users know `scalability_report.itwinai.data`."""

from scalability_report.itwinai.data import *  # noqa: F403
from scalability_report.itwinai.data import __all__ as __all__
