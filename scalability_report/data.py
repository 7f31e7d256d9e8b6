"""The name by which itwinai's users know `scalability_report.itwinai.data`."""

from scalability_report.itwinai.data import *  # noqa: F403
