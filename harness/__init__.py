"""Helpers that the tests, the benchmarks and the demo share. They are not part of the package.

- `models`: random weights with realistic shapes.
- `lag`, `memory`: measure event loop lag and resident memory.
- `busy`: a thread that competes for the GIL.
- `servers`, `stores`: start nginx, MinIO and Redis on loopback.
- `proxy`: a TCP proxy that injects faults.
- `latency`: a TCP proxy that delays each round trip.
- `ranks`: runs a function on several `torch.distributed` ranks.
- `vllm_cpu`: the settings and the model of the vLLM tests and benchmark.
- `soak`: a long run of random operations, cancellations and faults.
- `fuzz`, `fuzz_samples`: a mutation fuzzer for the parsers, and the files that it starts from.

These modules may import aiotensor, but not the tests or the benchmarks. The demo imports this file,
`lag` and `models`, so those three may need nothing but aiotensor's own dependencies.
"""
