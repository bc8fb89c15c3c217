"""The plan as docs/skipping.md states it, patch by patch, for patches of 16 pixels and blocks that fill the frame."""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter


class Patch(NamedTuple):
    pixels: np.ndarray  # [C,16,16], even if it is flat
    noise: float
    flat: bool


def boxes(pixels):
    return pixels.reshape(-1, 4, 4, 4, 4)


def means(pixels):
    return np.hstack([boxes(pixels).mean((2, 4)).reshape(-1, 16), pixels.mean(1), pixels.mean(2)])


def within(a, b, noise, pixel_floor=0, mean_floor=0):
    pixel = np.maximum(min(6 + 1.5 * noise, 32), pixel_floor)
    mean = np.maximum(min(3 + 0.6 * noise, 8), mean_floor)
    return (abs(a - b) <= pixel).all() and (abs(means(a) - means(b)) <= mean + 1e-6).all()


def alike(a, b):
    return within(a.pixels, b.pixels, min(a.noise, b.noise))


def unchanged(a, b, level):
    contrasts = [maximum_filter(own, (1, 3, 3)) - minimum_filter(own, (1, 3, 3)) for own in (a.pixels, b.pixels)]
    edges = level.at_edges * np.minimum(*contrasts)
    floors = level.flicker.pixel + edges + 1e-6, level.flicker.mean + means(edges)
    return within(a.pixels, b.pixels, min(a.noise, b.noise), *floors)


def patches_of(frame):
    """[H,W,C,16,16] → by row and column."""
    places = list(np.ndindex(frame.shape[:2]))
    noises = {place: np.sort(np.ptp(boxes(frame[place]), (2, 4)).max(0), None)[3] for place in places}
    most = sorted(noises.values())[len(places) // 3 - 1]
    found = {}
    for place in places:
        pixels, noise = frame[place], min(noises[place], most)
        even = pixels.mean((1, 2), keepdims=True) + 0 * pixels
        found[place] = Patch(even, 0, True) if within(pixels, even, noise) else Patch(pixels, noise, False)
    return found


def continuing(patches, lines):
    found = set()
    for first, *others in lines:
        for place in others:
            if alike(patches[first], patches[place]):
                found.add(place)
            else:
                first = place
    return found


def plain_plan(frames, size, level, video):
    """frames [T,H,W,C,16,16] → each patch's stand-in as (time, row, column), and the blocks that are left out."""
    count, rows, columns = frames.shape[:3]
    patches = {(t, *place): own for t in range(count) for place, own in patches_of(frames[t].astype(float)).items()}
    source, still = {}, set()
    for t in range(count):
        places = list(product([t], range(rows), range(columns)))
        for place in places if video and t else ():
            shown = source[t - 1, *place[1:]]
            if unchanged(patches[place], patches[shown], level):
                source[place] = shown
                still.add(place)
        for flat, cell in ((True, level.flat_cell), (False, level.cell)):
            leaders = {}  # by cell
            waiting = [place for place in places if place not in still and patches[place].flat == flat]
            for place in sorted(waiting, key=lambda place: sum((n % cell - (cell - 1) / 2) ** 2 for n in place[1:])):
                own = leaders.setdefault((place[1] // cell, place[2] // cell), [])
                source[place] = next((first for first in own if alike(patches[first], patches[place])), place)
                if source[place] == place:
                    own.append(place)

    def blocks(wanted):
        """Those that lie wholly in the wanted patches."""
        touched = [(t, row // size, column // size) for t, row, column in wanted]
        return {block for block in touched if touched.count(block) == size**2}

    across = [[(t, r, c) for c in range(columns)] for t in range(count) for r in range(rows)]
    down = [[(t, r, c) for r in range(rows)] for t in range(count) for c in range(columns)]
    flat = {place for place, own in patches.items() if own.flat}
    after_flat = {(t, row, column + 1) for t, row, column in blocks(flat)}
    left_out = {
        "nothing": set(),
        "flat": blocks(flat & continuing(patches, across)) & after_flat,
        "repeats": blocks(still) | blocks(continuing(patches, across)) | blocks(continuing(patches, down)),
    }[level.leaves_out]
    return source, {block for block in left_out if any(block[1:])}
