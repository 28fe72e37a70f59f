"""One module per peer. Each `run` returns the outputs on the test rows, one array per goal."""
