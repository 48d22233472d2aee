"""Real training, on transformers and TRL. The only package that imports them, or torch."""

import os

# Before huggingface_hub is imported, which reads it once. TRL reports each trainer that is built.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
