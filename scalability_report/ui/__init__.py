"""MLflow's own pages for a store, opened at an experiment's runs."""
