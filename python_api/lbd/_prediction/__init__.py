"""``mc_predict``. A pickled result of format 1 looks for its class in this module."""

from lbd._prediction.summary import Prediction

__all__ = ["Prediction"]
