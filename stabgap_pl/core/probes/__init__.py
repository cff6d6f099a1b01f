"""Measurements that explain a gap. `prober.py` says when they are made, and `moment.py` what they may ask for."""
