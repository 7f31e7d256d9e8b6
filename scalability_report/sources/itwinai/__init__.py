"""Read the runs that itwinai's trainer logs."""
