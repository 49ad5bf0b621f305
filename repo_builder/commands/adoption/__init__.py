"""Adopt models that were written for Triton by hand. Each becomes a release of its own, under its own name.

`flow` joins the steps. `originals` serves a copy of the models, and `survey` finds what each calls. `staging` makes a
release of each, by an ordinary build or else by `keeping` it as written. `judging` serves those side by side, and
`outcome` promotes them.
"""
