"""afinar beside its peers, each as a whole process. Run `python -m benchmarks --help`."""
