"""The name by which itwinai's users know `scalability_report.itwinai.reports`."""

from scalability_report.itwinai.reports import *  # noqa: F403
