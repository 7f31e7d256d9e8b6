"""A simulated GPU that runs behind its host, for the real recorder to measure. All is synthetic.

Time is virtual. Each stream knows when its queued work will be done, so an operation's times are
worked out the moment it is launched, and the host's clock only moves when the host works or waits.
"""
