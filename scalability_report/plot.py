"""The name by which itwinai's users know `scalability_report.itwinai.plot`."""

from scalability_report.itwinai.plot import *  # noqa: F403
from scalability_report.itwinai.plot import __all__ as __all__
