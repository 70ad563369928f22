"""The read-only driver for hf:// URLs, which name files in a repository on the Hugging Face hub.

- `driver`: the driver and its storage options, and the hub's HTTP API.
- `url`: the parts of an hf:// URL.
- `settings`: the user's token, and the environment variables of huggingface_hub.
- `offline`: reads the files that huggingface_hub has downloaded to its cache.

This package may import `core`, `drivers.file`, `drivers.http` and the shared modules of `drivers`.
"""

from aiotensor.drivers.hub.driver import HubDriver

__all__ = ["HubDriver"]
