"""Benchmarks of aiotensor against other libraries. Start with `python -m benchmarks --help`.

docs/performance.md explains the method and has the results.

- `scenario`: what a scenario and a case are.
- `scenarios/`: the list of benchmarks.
- `loaders`, `peers`, `savers`: the load and save cases that several scenarios share.
- `fixtures`: the files and servers that scenarios need.
- `runner`: runs a scenario's cases in turns.
- `launch`: starts a fresh process for each run.
- `measure`: times one run, inside that process.
- `results`, `chart`: the Markdown tables, the JSON files and the README's chart.
- `vllm_start`: vLLM's loaders, from a bucket to the first token. It is a program of its own.

This package may import aiotensor and `harness`. Other libraries that are benchmarked are imported
only by the cases that use them. Keep this file free of imports: a forked run loads it before it has
set its environment variables.
"""
