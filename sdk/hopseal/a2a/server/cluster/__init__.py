"""Storage and coordination, so that tasks outlive a worker and several workers can share them."""
