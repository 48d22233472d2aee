import os

from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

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
