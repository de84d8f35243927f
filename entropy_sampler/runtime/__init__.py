"""Loading a model: GPU placement, cache sizes and decode timings."""
