"""Real training, on transformers and TRL. The only package that imports them, or torch."""

import os

# Before huggingface_hub is imported, which reads it once. TRL reports each trainer that is built.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# With a GPU, transformers would fetch kernels from the Hub for any model that it loads, even a local one.
os.environ.setdefault("USE_HUB_KERNELS", "0")
