"""Run a training script at several sizes, and keep track of what has been run.

This file imports nothing, because `rank` and `supervisor` start with every job.
"""
