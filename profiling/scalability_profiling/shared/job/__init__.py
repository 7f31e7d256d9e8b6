"""Turn the measurements of all ranks into a job's figures.

The publisher and the report both use this, so MLflow's metrics and the report cannot disagree
about a definition.
"""
