"""Copy jobs from a spool to MLflow. This runs in a process of its own, never in a rank."""
