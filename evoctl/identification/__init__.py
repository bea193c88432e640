"""Fitting a Plant's parameters and delays to logs, by open-loop simulation or by one-step prediction."""
