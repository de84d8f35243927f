"""`entropy-sampler tune`: sweeps over settings, measures the samples, and writes reports."""
