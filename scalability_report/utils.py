"""The name by which itwinai's users know `scalability_report.itwinai.utils`."""

from scalability_report.itwinai.utils import *  # noqa: F403
