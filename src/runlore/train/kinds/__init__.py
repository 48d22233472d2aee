"""One module per kind of training, each with `build(config, launch) -> Job`."""
