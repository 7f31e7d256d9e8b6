"""itwinai's interface and its report, as views of our own analysis."""
