"""The name by which itwinai's users know `scalability_report.itwinai.plot`."""

from scalability_report.itwinai.plot import *  # noqa: F403
