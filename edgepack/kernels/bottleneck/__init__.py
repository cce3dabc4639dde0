"""An inverted residual as one kernel."""
