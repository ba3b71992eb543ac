"""Matching the annotations of one image across rounding, rescaling and removed boxes.

Nearest-neighbor searches over single boxes propose image pairs in O(N log N). Each proposal is
then verified by counting the boxes that coincide under one scale.
"""

from typing import NamedTuple

import numpy as np

from workbench.common import ragged
from workbench.common.ragged import Array
from workbench.data.signatures import ImageSignatures, hash_rows

NEIGHBOR_COUNT = 4
SEARCH_RADIUS = 0.006  # in the unit cube of box descriptors
PIXEL_TOLERANCE = 0.99  # rounding and truncation move a coordinate by less than one pixel
GRID_TOLERANCE = 0.001  # of the longer side: VG150 stores boxes on a grid of 1024 steps
MAX_TOLERANCE = 0.02  # of the longer side, for coordinates that are fractions or very small
MIN_SCALE_CHANGE = 0.05  # an estimated scale closer to 1 would explain a shift of a few pixels
INLIER_TOLERANCE = 0.02  # between the scale of a box and that of the best-determined box
TEMPLATE_IMAGE_COUNT = 3  # coordinates that recur in this many images identify none of them
SIMPLE_BOX_COUNT = 3  # annotations of at most this many boxes can be equal by coincidence
MIN_SUPPORT = 3  # see `_verify_scale`
CHUNK_BOX_COUNT = 50_000  # bounds the memory of verification


class _BoxPairs(NamedTuple):
    """All pairs of boxes of one class within the proposed image pairs."""

    proposals: Array  # (M,) index of the image pair
    query_rows: Array  # (M,)
    reference_rows: Array  # (M,)


def match_annotations(query: ImageSignatures, reference: ImageSignatures) -> tuple[Array, Array]:
    """Find the images that occur in both sets, by their labeled boxes.

    The result for a query image does not depend on the other query images.

    Returns:
        Boolean masks over the images of `query` and of `reference`.
    """
    originals = _find_originals(reference)
    is_original_image = originals == np.arange(len(reference))
    is_original_box = is_original_image[reference.box_image_indices]
    is_distinctive = _find_distinctive_boxes(reference, is_original_box)
    proposals = _propose_pairs(query, reference, np.flatnonzero(is_distinctive & is_original_box))
    box_totals = query.box_counts[proposals[:, 0]].cumsum()
    chunk_starts = np.flatnonzero(np.diff(box_totals // CHUNK_BOX_COUNT)) + 1
    in_query = np.zeros(len(query), bool)
    in_reference = np.zeros(len(reference), bool)
    for chunk in np.split(proposals, chunk_starts):
        query_indices, reference_indices = chunk.T
        rows = reference.get_box_rows(reference_indices)
        is_match = _verify_proposals(
            query[query_indices], reference[reference_indices], is_distinctive[rows]
        )
        in_query[query_indices[is_match]] = True
        matched_originals = originals[reference_indices[is_match]]
        in_reference[matched_originals] = True
    return in_query, in_reference[originals]


def _find_originals(images: ImageSignatures) -> Array:
    """Return the (B,) index of the first image with the same annotation.

    An image with at most `SIMPLE_BOX_COUNT` boxes maps to itself.
    """
    hashes = images.hash_annotations()
    _, first_indices, groups = np.unique(hashes, return_index=True, return_inverse=True)
    identity_indices = np.arange(len(images))
    return np.where(images.box_counts > SIMPLE_BOX_COUNT, first_indices[groups], identity_indices)


def _find_distinctive_boxes(images: ImageSignatures, is_original_box: Array) -> Array:
    """Return a (N,) mask that is false for a box that recurs or that starts at the origin."""
    _, groups = np.unique(hash_rows(images.boxes), return_inverse=True)
    occurrences = np.column_stack([groups, images.box_image_indices])
    unique_occurrences = ragged.find_unique_rows(occurrences[is_original_box])
    image_counts = np.bincount(unique_occurrences[:, 0], minlength=len(groups))
    return (image_counts[groups] < TEMPLATE_IMAGE_COUNT) & images.boxes[:, :2].any(1)


def _propose_pairs(query: ImageSignatures, reference: ImageSignatures, rows: Array) -> Array:
    """Return the (K, 2) image pairs with the same id, or with several similar boxes in `rows`."""
    proposals = [np.column_stack(ragged.match_equal_keys(query.id_hashes, reference.id_hashes))]
    query_images = query.box_image_indices
    reference_images = reference.box_image_indices[rows]
    indexed_counts = np.bincount(reference_images, minlength=len(reference))
    for compute_descriptors in _compute_direction_descriptors, _compute_position_descriptors:
        # The class is one more coordinate, in which unequal values are beyond the search radius.
        query_points = np.column_stack([query.class_hashes, compute_descriptors(query)])
        reference_points = np.column_stack([reference.class_hashes, compute_descriptors(reference)])
        query_rows, neighbors = _find_neighbors(query_points, reference_points[rows])
        votes = np.column_stack([query_rows, reference_images[neighbors]])
        box_rows, voted_images = ragged.find_unique_rows(votes).T
        vote_keys = query_images[box_rows] * len(reference) + voted_images
        pair_keys, vote_counts = np.unique(vote_keys, return_counts=True)
        query_indices, reference_indices = np.divmod(pair_keys, len(reference))
        available_counts = indexed_counts[reference_indices]
        box_counts = np.minimum(query.box_counts[query_indices], available_counts)
        required_counts = (box_counts / 3).clip(2, available_counts)
        pairs = np.column_stack([query_indices, reference_indices])
        proposals.append(pairs[vote_counts >= required_counts])
    return ragged.find_unique_rows(np.concatenate(proposals))


def _find_neighbors(query_points: Array, reference_points: Array) -> tuple[Array, Array]:
    """Return the query and reference rows of nearest finite points within `SEARCH_RADIUS`."""
    from scipy.spatial import KDTree  # slow to import, and not needed to read a dataset

    is_query_finite = np.isfinite(query_points).all(1)
    is_reference_finite = np.isfinite(reference_points).all(1)
    query_rows = np.flatnonzero(is_query_finite)
    reference_rows = np.flatnonzero(is_reference_finite)
    tree = KDTree(reference_points[reference_rows], balanced_tree=False, compact_nodes=False)
    _, neighbors = tree.query(
        query_points[query_rows], NEIGHBOR_COUNT, p=np.inf, distance_upper_bound=SEARCH_RADIUS
    )
    hits, ranks = np.nonzero(neighbors < len(reference_rows))
    return query_rows[hits], reference_rows[neighbors[hits, ranks]]


def _compute_direction_descriptors(images: ImageSignatures) -> Array:
    """Return (N, 3) x1, y1 and x2 divided by x2 + y2, which is invariant to uniform scaling."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return images.boxes[:, :3] / (images.boxes[:, 2:3] + images.boxes[:, 3:])


def _compute_position_descriptors(images: ImageSignatures) -> Array:
    """Return (N, 4) corners as fractions of the image size; not finite where that is unknown."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return images.boxes / np.tile(images.sizes, 2).repeat(images.box_counts, axis=0)


def _verify_proposals(
    query: ImageSignatures, reference: ImageSignatures, is_distinctive: Array
) -> Array:
    """Return the (K,) mask of where `query[k]` and `reference[k]` are one image at some scale."""
    query_images = query.box_image_indices
    query_keys = (query_images << 32) + query.class_hashes
    reference_keys = (reference.box_image_indices << 32) + reference.class_hashes
    query_rows, reference_rows = ragged.match_equal_keys(query_keys, reference_keys)
    pairs = _BoxPairs(query_images[query_rows], query_rows, reference_rows)
    has_sizes = (query.sizes > 0) & (reference.sizes > 0)
    identity = np.ones((len(query), 2))
    size_ratios = np.divide(query.sizes, reference.sizes, out=identity.copy(), where=has_sizes)
    estimates = identity * _estimate_scales(query, reference, pairs)[:, None]
    is_match = np.zeros(len(query), bool)
    for scales, is_estimated in (identity, False), (size_ratios, False), (estimates, True):
        is_match |= _verify_scale(query, reference, is_distinctive, pairs, scales, is_estimated)
    return is_match


def _estimate_scales(query: ImageSignatures, reference: ImageSignatures, pairs: _BoxPairs) -> Array:
    """Return the (K,) query pixels per reference pixel, by least squares over similar boxes."""
    differences = _compute_direction_descriptors(query)[pairs.query_rows].clip(-2, 2)
    differences -= _compute_direction_descriptors(reference)[pairs.reference_rows]
    distances = np.abs(differences).max(1)
    similar_pairs = np.flatnonzero(distances <= SEARCH_RADIUS)
    proposals, query_rows, reference_rows = (column[similar_pairs] for column in pairs)
    query_boxes = query.boxes[query_rows].astype(float)
    reference_boxes = reference.boxes[reference_rows].astype(float)
    products = (query_boxes * reference_boxes).sum(1)
    norms = (reference_boxes**2).sum(1)
    errors = distances[similar_pairs] + 1 / np.sqrt(norms)  # rounding matters most near the origin
    anchors = ragged.select_top_per_group(proposals, 1 / errors, 1)
    scales = np.ones(len(query))
    scales[proposals[anchors]] = products[anchors] / norms[anchors]
    is_inlier = np.isclose(products / norms, scales[proposals], rtol=INLIER_TOLERANCE)
    product_sums = np.bincount(proposals, products * is_inlier, len(query))
    norm_sums = np.bincount(proposals, norms * is_inlier, len(query))
    np.divide(product_sums, norm_sums, out=scales, where=norm_sums > 0)
    is_near_identity = np.abs(scales - 1) < MIN_SCALE_CHANGE
    return np.where(is_near_identity, 1, scales)


def _verify_scale(
    query: ImageSignatures,
    reference: ImageSignatures,
    is_distinctive: Array,
    pairs: _BoxPairs,
    scales: Array,
    is_estimated: bool,
) -> Array:
    """Return the (K,) mask of where enough boxes coincide after scaling each reference.

    Each coinciding distinctive box adds 1 to the support. If all the boxes of one image
    coincide, the others count too, and each image that is matched in full adds 1. An equal id
    adds 2, and a scale that was estimated from the boxes subtracts 1.
    """
    hits = _find_coinciding_boxes(query, reference, pairs, scales)
    query_rows = pairs.query_rows[hits]
    reference_rows = pairs.reference_rows[hits]
    distinctive_rows = reference_rows[is_distinctive[reference_rows]]
    match_counts = np.minimum(
        _count_boxes(query, query_rows), _count_boxes(reference, reference_rows)
    )
    distinctive_counts = np.minimum(match_counts, _count_boxes(reference, distinctive_rows))
    min_box_counts = np.minimum(query.box_counts, reference.box_counts)
    max_box_counts = np.maximum(query.box_counts, reference.box_counts)
    is_contained = (match_counts == min_box_counts) & (distinctive_counts > 0)
    is_equal = match_counts == max_box_counts
    has_same_id = query.id_hashes == reference.id_hashes
    support = np.where(is_contained, match_counts + 1 + is_equal, distinctive_counts)
    support += 2 * has_same_id - is_estimated

    matches_half = match_counts >= (min_box_counts / 2).clip(2)
    is_plausible = np.where(has_same_id, match_counts > is_estimated, matches_half)
    is_plausible |= query.hash_annotations() == reference.hash_annotations()  # even a single box
    is_plausible &= match_counts > 0
    has_files = (query.file_sizes > 0) & (reference.file_sizes > 0)
    # An equal id and annotation identify even a template, unless the files can be compared.
    is_same_record = has_same_id & is_equal & ~has_files
    return is_plausible & ((support >= MIN_SUPPORT) | is_same_record)


def _count_boxes(images: ImageSignatures, rows: Array) -> Array:
    """Return the (B,) number of distinct box `rows` in each image."""
    image_indices = images.box_image_indices[np.unique(rows)]
    return np.bincount(image_indices, minlength=len(images))


def _find_coinciding_boxes(
    query: ImageSignatures, reference: ImageSignatures, pairs: _BoxPairs, scales: Array
) -> Array:
    """Return the indices of the `pairs` that differ only by rounding and clipping to the image."""
    sizes = np.maximum(query.sizes, reference.sizes * scales)  # in query pixels; 0 if unknown
    sides = sizes.max(1).astype(np.float32)
    box_extents = np.maximum(query.boxes[:, 2], query.boxes[:, 3])
    np.maximum.at(sides, query.box_image_indices, box_extents)
    pixel_sizes = scales.max(1).clip(1)
    tolerances = (PIXEL_TOLERANCE * pixel_sizes).clip(GRID_TOLERANCE * sides, MAX_TOLERANCE * sides)
    limits = np.where(sizes > 0, sizes - tolerances[:, None], np.inf)
    hits = np.arange(len(pairs.proposals))
    for column, axis in enumerate((0, 1, 0, 1)):  # few pairs remain after the first column
        proposals, query_rows, reference_rows = (indices[hits] for indices in pairs)
        query_values = query.boxes[query_rows, column]
        reference_values = reference.boxes[reference_rows, column] * scales[proposals, axis]
        clipped = np.clip([query_values, reference_values], 0, limits[proposals, axis])
        distances = np.abs(clipped[0] - clipped[1])
        hits = hits[distances <= tolerances[proposals]]
    return hits
