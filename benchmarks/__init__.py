"""What measures the project. Run one with `python tools/benchmark.py NAME`."""
