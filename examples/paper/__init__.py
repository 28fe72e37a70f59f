"""Reproduces "Fair Learning by Model Averaging": run `examples.paper.simulation` and `examples.paper.fronts`."""
