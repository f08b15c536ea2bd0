"""The seed voxels as a shape in space: neighbours, mirror images, and the symmetry and fragmentation of an atlas."""

from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bids_m2gi.science.parcellation.agreement import agreement


class Layout:
    """The voxels of a 3D mask, in C order. `affine` takes their indices to millimetres, with x = 0 the midline."""

    def __init__(self, mask: np.ndarray, affine: np.ndarray) -> None:
        self.affine, self.voxels = affine, np.flatnonzero(mask)
        self.coordinates = np.argwhere(mask) @ affine[:3, :3].T + affine[:3, 3]
        self.position = np.full(mask.shape, -1, dtype=np.int32)
        self.position[mask] = np.arange(len(self.coordinates))

    def volume(self, values: np.ndarray) -> np.ndarray:
        """The voxels' values in their places, with 0 around them."""
        volume = np.zeros(self.position.shape, dtype=values.dtype)
        volume.flat[self.voxels] = values
        return volume

    @cached_property
    def edges(self) -> np.ndarray:
        """(2, n): the pairs of voxels that share a face."""
        along = (np.moveaxis(self.position, axis, 0) for axis in range(3))
        pairs = np.concatenate([np.stack([grid[:-1].ravel(), grid[1:].ravel()]) for grid in along], axis=1)
        return np.ascontiguousarray(pairs[:, (pairs >= 0).all(axis=0)])

    @cached_property
    def mirror(self) -> np.ndarray:
        """The voxel nearest to each one's mirror image, or −1 where that is the voxel itself or outside the mask."""
        inverse = np.linalg.inv(self.affine)
        indices = np.floor((self.coordinates * [-1, 1, 1]) @ inverse[:3, :3].T + inverse[:3, 3] + 0.5).astype(int)
        inside = ((indices >= 0) & (indices < self.position.shape)).all(axis=1)
        mirror = np.full(len(indices), -1)
        mirror[inside] = self.position[tuple(indices[inside].T)]
        return np.where(mirror == np.arange(len(mirror)), -1, mirror)

    def pieces(self, labels: np.ndarray) -> np.ndarray:
        """A number for each connected piece of each parcel."""
        first, second = self.edges
        same = labels[first] == labels[second]
        graph = coo_array((np.ones(same.sum()), (first[same], second[same])), shape=(len(labels), len(labels)))
        return connected_components(graph, directed=False)[1]

    def strays(self, labels: np.ndarray) -> np.ndarray:
        """Whether each voxel lies outside its parcel's largest piece."""
        pieces = self.pieces(labels)
        sizes = np.bincount(pieces)
        parcel = np.zeros(len(sizes), dtype=int)
        parcel[pieces] = labels
        by_size = np.argsort(-sizes, kind="stable")
        stray = np.ones(len(sizes), dtype=bool)
        stray[by_size[np.unique(parcel[by_size], return_index=True)[1]]] = False
        return stray[pieces]


def shape_scores(labels: np.ndarray, layout: Layout) -> dict[str, float]:
    """`symmetry`: the ARI of an atlas with its mirror image. `bilaterality`: the share of mirror pairs in one parcel.

    `fragmentation`: the share of voxels outside the largest piece of their parcel in their hemisphere.
    """
    paired = layout.mirror >= 0
    own, opposite = labels[paired], labels[layout.mirror[paired]]
    enough = len(own) > 1
    return {
        "symmetry": agreement(own, opposite)["ari"] if enough else np.nan,
        "bilaterality": float(np.mean(own == opposite)) if enough else np.nan,
        "fragmentation": float(layout.strays(2 * labels.astype(int) + (layout.coordinates[:, 0] > 0)).mean()),
    }
