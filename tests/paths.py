"""Settings that send small test arrays down each code path: overrides of `tuning`, and a thread count."""

# Sizes so small that arrays of a few dozen elements span many tiles, tasks, segments, slabs and buckets.
MINIATURE = {
    "small_size": 0,
    "task_size": 8,
    "tile_bytes": 256,
    "slab_results": 6,
    "fused_rows": (4, 1000),
    "serial_scatter_bytes": 0,
    "packed_argsort": True,
    "simd_sort_bytes": lambda: 1 << 37,
    "long_sort_row": 40,
    "bucket_size": 8,
    "parallel_products": (1, 1 << 32),
    "blas_task_work": 1,
    "product_blocks": (8, 1 << 10),
    "tiled_task_work": 1,
    "convolution_band": (12, 256),
    "attention_blocks": ((18, 32), (12, 32)),
    "segment_piece": 8,
    "cache_bytes": lambda: 0,
}
PATHS = {
    "small": ({}, 2),
    "serial": ({"small_size": 0, "simd_sort_bytes": lambda: 16, "long_sort_row": 200}, 1),
    "parallel": (MINIATURE, 3),
}
