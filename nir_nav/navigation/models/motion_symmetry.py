"""The action of the square's symmetries on a gravity-aligned front end's features."""

import numpy as np

from nir_nav.nn.symmetry import SQUARE_SYMMETRIES, GroupAction, create_identity_action

FEATURES_PER_SET = 6  # acceleration and angular rate, 3 axes each


def create_motion_action(input_count: int) -> GroupAction:
    """Return the action on sets of features. A reflection negates angular rate, a pseudovector."""
    matrices = []
    for symmetry in SQUARE_SYMMETRIES:
        vector_transform = np.eye(3)
        vector_transform[:2, :2] = symmetry
        matrices.append(np.kron(np.diag([1, np.linalg.det(symmetry).round()]), vector_transform))
    set_action = GroupAction.from_matrices(matrices)
    return create_identity_action(input_count // FEATURES_PER_SET) * set_action
