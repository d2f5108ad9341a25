"""`merge --tune`: learning a weight for each model and layer from data.

`plan` and `report` need no torch. `tuning` runs a plan: it has `fitting` train a `learned_merge`.
"""
