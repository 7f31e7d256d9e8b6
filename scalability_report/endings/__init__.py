"""Read how a job ended from its ordinary output, and tell the first cause from its echoes."""

from scalability_report.endings.cause import Failure, first_cause, quote
from scalability_report.endings.clues import Kind, Transcript
from scalability_report.endings.reader import OutputReader, read_output

__all__ = ["Failure", "Kind", "OutputReader", "Transcript", "first_cause", "quote", "read_output"]
