//! Cluster harness, cluster tests, benchmarks and the demo.
