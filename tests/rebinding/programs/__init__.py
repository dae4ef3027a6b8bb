"""Programs as their fields write them. None imports tapegraph. Each has `loss(x)`, and a `START` for x."""
