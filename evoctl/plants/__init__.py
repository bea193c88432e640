"""Plants written as equations: declarations, hardware effects, float64 simulation and tracing."""
