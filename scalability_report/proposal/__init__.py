"""`scalability proposal`: from a plan and measurements to a request for computing time.

`plan_file.py` reads the plan, and `source.py` its measurements. `sizing.py` finds each kind of
run's series and size, `hours.py` its time, and `budget.py` adds them up. `compose.py` puts the
sentences, tables and figure in order, and `folder.py` writes the files.
"""
