"""Tests with a real vLLM. `make test-vllm` runs them, and plain `pytest` leaves them out."""
