import os
import signal
import tempfile

from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_OFFLINE"] = "1"
_DATASETS_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _DATASETS_CACHE.name
# A shell starts a background job with Ctrl-C ignored, and the tests of an interruption need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Seeded and quick by default. EXAMPLES=2000 makes a deep run.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 15)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
