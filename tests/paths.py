"""Settings that steer small test arrays down each path: tuning sizes, and a thread count."""

# Sizes so small that arrays of a few dozen elements meet many tiles, tasks, segments, slabs and buckets.
MINIATURE = {
    "small_size": 0,
    "task_size": 8,
    "tile_bytes": 256,
    "slab_results": 6,
    "fused_rows": (4, 1000),
    "lone_scatter_bytes": 0,
    "packed_argsort": True,
    "simd_sort_bytes": lambda: 1 << 37,
    "long_row": 40,
    "bucket_size": 8,
    "shared_products": (1, 1 << 32),
    "product_task": 1,
    "product_blocks": (8, 1 << 10),
    "tiled_task": 1,
    "band": (12, 256),
    "attention_blocks": ((18, 32), (12, 32)),
    "segment_piece": 8,
    "cache_bytes": lambda: 0,
}
PATHS = {
    "small": ({}, 2),
    "serial": ({"small_size": 0, "simd_sort_bytes": lambda: 16, "long_row": 200}, 1),
    "parallel": (MINIATURE, 3),
}
