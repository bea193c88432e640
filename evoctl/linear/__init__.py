"""Linear control design: operating points, linearization, the LQR and the Kalman filter."""
