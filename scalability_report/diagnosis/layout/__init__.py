"""Work out which ranks communicate with which, and the job's TP, PP and DP sizes."""
