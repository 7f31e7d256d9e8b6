"""The only code that resolves, opens or writes an MLflow store.

uri        what a path or an address means
reading    `open_store`, which never changes a store; base, sql, files, client and server serve it
writing    `Writer`, which changes only the runs that bear our tags
opening    MLflow's client, on a store that it will neither migrate nor ruin
artifacts  where a run's files are, even if its store has been moved
"""
