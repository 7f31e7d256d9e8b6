"""The only code that resolves, opens or writes an MLflow store."""
