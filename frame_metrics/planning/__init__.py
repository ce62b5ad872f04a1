"""Planning: from a query's metrics and options to a plan of primitives that any engine can run."""
