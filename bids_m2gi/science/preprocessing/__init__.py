"""From raw T1w and BOLD arrays to series on the template.

Coordinates are millimetres in the NIfTI world frame (right, anterior, superior), held as (3, ...) arrays. A transform
called `a_to_b` takes a point of space a to the matching point of space b, and so pulls b's image into space a.
Nothing here draws a random number.
"""
