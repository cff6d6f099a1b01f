"""What is written to disk and read back: runs, sweeps, configs, and other tools' logs."""
