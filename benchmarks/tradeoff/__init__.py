"""What fairness costs in accuracy, for this library and its peers: `python -m benchmarks.tradeoff`."""
