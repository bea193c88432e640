"""Step-response metrics, robustness sweeps and baselines of a trained controller."""
