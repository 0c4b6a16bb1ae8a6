"""The models that the benchmarks time and train. Each takes its kind of dropout as an argument."""
