from tests.training.conftest import _models_promote_ranks, piece_by_piece

__all__ = ["_models_promote_ranks", "piece_by_piece"]
