"""What every op stands on: tensor state, storage versions, graph nodes, and `apply`."""
