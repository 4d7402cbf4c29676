"""What is too large to be meant. Each limit is well above real use, and checked before any work."""

MOST_PIXELS, LONGEST_SIDE = 150_000_000, 65_535
MOST_OBJECTS = 10_000  # in one image
FARTHEST_POINT = 4 * LONGEST_SIDE  # of a polygon; rasterising takes memory for each pixel of edge


def size_problem(size: tuple[int, int]) -> str | None:
    if size[0] * size[1] <= MOST_PIXELS and max(size) <= LONGEST_SIDE:
        return None
    return (
        f"is {size[1]}x{size[0]}, and the limits are {MOST_PIXELS // 10**6} megapixels and "
        f"{LONGEST_SIDE:,} px a side. Shrink it, or cut it into tiles."
    )
