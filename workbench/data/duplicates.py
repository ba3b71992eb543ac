"""Detection of images that occur in two sets or splits, by file content and by annotation."""

from itertools import combinations

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.data.annotation_matching import match_annotations
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import LazyImage
from workbench.data.signatures import ImageSignatures, get_file_sizes
from workbench.data.vocabulary import Vocabulary


def find_duplicates(
    graphs: SceneGraphs, vocabulary: Vocabulary, reference: ImageSignatures
) -> tuple[Array, Array]:
    """Find the images that are both in `graphs` and in `reference`, under any id.

    Args:
        graphs: The images to look up.
        vocabulary: The names of the labels in `graphs`.
        reference: The images to search.

    Returns:
        Boolean masks over the images of `graphs` and of `reference`.
    """
    query = ImageSignatures.from_graphs(graphs, vocabulary, reference.file_sizes)
    in_query, in_reference = match_annotations(query, reference)
    hashes, first_indices = np.unique(query.photo_hashes, return_index=True)
    is_shared = np.isin(hashes, reference.photo_hashes) & (hashes != 0)
    # An image is decoded only if it would add a duplicate that the annotations did not show.
    unmatched = np.append(query.photo_hashes[~in_query], reference.photo_hashes[~in_reference])
    is_shared &= np.isin(hashes, unmatched)
    shared_images = graphs.images[first_indices[is_shared]]
    is_shared[is_shared] = [_has_content(image) for image in shared_images]
    shared_hashes = hashes[is_shared]
    return (
        in_query | np.isin(query.photo_hashes, shared_hashes),
        in_reference | np.isin(reference.photo_hashes, shared_hashes),
    )


def find_split_duplicates(
    splits: dict[str, SceneGraphs], vocabulary: Vocabulary
) -> dict[tuple[str, str], list[str]]:
    """Map each pair of splits that share images to the ids of those images in the first split."""
    duplicates = {}
    names = [name for name, graphs in splits.items() if len(graphs)]
    for first, second in combinations(names, 2):
        file_sizes = get_file_sizes(splits[second])
        reference = ImageSignatures.from_graphs(splits[first], vocabulary, file_sizes)
        _, is_duplicate = find_duplicates(splits[second], vocabulary, reference)
        if is_duplicate.any():
            duplicates[first, second] = splits[first].ids[is_duplicate].tolist()
    return duplicates


def _has_content(image: LazyImage) -> bool:
    """Return False for a uniform or undecodable image, which may be a placeholder."""
    try:
        return image.open().getcolors(maxcolors=1) is None
    except WorkbenchError:
        return False
