"""`scalability doctor --verify`: check the recorder against workloads that also time themselves.

`node.verify_node` is the entry. It starts ranks (`processes`, `rank`), which run the `workloads`
under the real recorder and write down their own `timings`. It then compares the two (`checks`).
Only the ranks import torch, and nothing here imports MLflow.
"""
