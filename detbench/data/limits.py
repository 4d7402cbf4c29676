"""What is too large to be meant. Each limit is well above real use, and checked before any work."""

MAX_PIXELS, MAX_SIDE = 150_000_000, 65_535
MAX_OBJECTS = 10_000  # in one image
MAX_COORDINATE = 4 * MAX_SIDE  # of a polygon; rasterising takes memory for each pixel of edge


def size_problem(size: tuple[int, int]) -> str | None:
    if size[0] * size[1] <= MAX_PIXELS and max(size) <= MAX_SIDE:
        return None
    return (
        f"is {size[1]}x{size[0]}, and the limits are {MAX_PIXELS // 10**6} megapixels and "
        f"{MAX_SIDE:,} px a side. Shrink it, or cut it into tiles."
    )
