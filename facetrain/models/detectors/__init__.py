"""Complete detection networks."""
