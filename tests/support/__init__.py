"""Helpers that only the tests use. They may import aiotensor and `harness`.

- `samples`: seeded random tensors and models.
- `compare`: bit-for-bit comparison of tensors and trees.
- `forge`: builds files with a chosen index.
- `memory_store`: an in-memory driver that records its reads.
- `web`, `hub`: an HTTP server that tests control, and a fake Hugging Face Hub built on it.
- `late_cuda`: a stand-in for CUDA, for machines without a GPU.
- `gpus`: runs one test on that stand-in and on real GPUs.
"""
