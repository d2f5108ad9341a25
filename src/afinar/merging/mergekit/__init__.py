"""mergekit 0.1.5's YAML configurations."""
