"""Supervised fitting of a controller to a log, and import of fitted scikit-learn estimators."""
