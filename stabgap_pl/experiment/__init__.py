"""From a config to a run: the module, the data and the callbacks, joined by LightningCLI."""
