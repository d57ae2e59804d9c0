"""An information bottleneck toolkit for Keras, built on MINE."""

import importlib
from typing import TYPE_CHECKING, Any

from mine_ib import plots
from mine_ib.bottleneck.factorized import FactorizedBottleneck
from mine_ib.bottleneck.layer import Bottleneck
from mine_ib.compression.codec import Codec, load_codec
from mine_ib.compression.codec_fit import fit_codec
from mine_ib.evaluation.exact_curves import discrete_curve, gaussian_curve
from mine_ib.evaluation.information import rate_bounds
from mine_ib.evaluation.layer_information import layer_information
from mine_ib.evaluation.result import Information
from mine_ib.fairness.certificate import Leakage, leakage
from mine_ib.feature_selection.encoder import FeatureEncoder
from mine_ib.layers.critics import ConcatCritic, CosineCritic, SeparableCritic
from mine_ib.layers.decoders import GaussianDecoder, GaussianNLL
from mine_ib.layers.encoders import Code, StochasticEncoder
from mine_ib.layers.gaussian_encoder import GaussianEncoder
from mine_ib.layers.mine import MINE
from mine_ib.layers.noise_encoders import AdditiveNoiseEncoder, PropagatedNoiseEncoder
from mine_ib.models.callbacks import InformationPath, LayerPath
from mine_ib.models.gan import MineBiGAN, MineGAN
from mine_ib.models.information_bottleneck import InformationBottleneck
from mine_ib.models.multi_view import MultiViewBottleneck
from mine_ib.mutual_info.estimate import estimate_mi
from mine_ib.mutual_info.result import MIEstimate
from mine_ib.penalties.anchored import AnchoredCritic, FittedAnchorCritic
from mine_ib.penalties.base import Penalty, Reading
from mine_ib.penalties.mine import MINEPenalty
from mine_ib.penalties.variational import CEB, CLUB, VIB, LeaveOneOut
from mine_ib.sweeps.result import Curve
from mine_ib.sweeps.runner import sweep
from mine_ib.training.compile_cache import enable_compile_cache

if TYPE_CHECKING:
    from mine_ib.feature_selection.information import feature_information
    from mine_ib.feature_selection.result import FeatureInformation
    from mine_ib.feature_selection.selector import BottleneckSelector
    from mine_ib.mutual_info.ranking import mi_matrix, mi_ranking, mi_scores
    from mine_ib.mutual_info.time_series import lagged_mi, transfer_entropy
    from mine_ib.tabular.estimators import BottleneckClassifier, BottleneckRegressor
    from mine_ib.tabular.trade_off import trade_off

__version__ = "0.7.0"

__all__ = [
    "CEB",
    "CLUB",
    "MINE",
    "VIB",
    "AdditiveNoiseEncoder",
    "AnchoredCritic",
    "Bottleneck",
    "BottleneckClassifier",
    "BottleneckRegressor",
    "BottleneckSelector",
    "Code",
    "Codec",
    "ConcatCritic",
    "CosineCritic",
    "Curve",
    "FactorizedBottleneck",
    "FeatureEncoder",
    "FeatureInformation",
    "FittedAnchorCritic",
    "GaussianDecoder",
    "GaussianEncoder",
    "GaussianNLL",
    "Information",
    "InformationBottleneck",
    "InformationPath",
    "LayerPath",
    "Leakage",
    "LeaveOneOut",
    "MIEstimate",
    "MINEPenalty",
    "MineBiGAN",
    "MineGAN",
    "MultiViewBottleneck",
    "Penalty",
    "PropagatedNoiseEncoder",
    "Reading",
    "SeparableCritic",
    "StochasticEncoder",
    "discrete_curve",
    "enable_compile_cache",
    "estimate_mi",
    "feature_information",
    "fit_codec",
    "gaussian_curve",
    "lagged_mi",
    "layer_information",
    "leakage",
    "load_codec",
    "mi_matrix",
    "mi_ranking",
    "mi_scores",
    "plots",
    "rate_bounds",
    "sweep",
    "trade_off",
    "transfer_entropy",
]


_LAZY_MODULES = {
    "BottleneckClassifier": "tabular.estimators",
    "BottleneckRegressor": "tabular.estimators",
    "trade_off": "tabular.trade_off",
    "BottleneckSelector": "feature_selection.selector",
    "FeatureInformation": "feature_selection.result",
    "feature_information": "feature_selection.information",
    **dict.fromkeys(("mi_matrix", "mi_ranking", "mi_scores"), "mutual_info.ranking"),
    **dict.fromkeys(("lagged_mi", "transfer_entropy"), "mutual_info.time_series"),
}


def __getattr__(name: str) -> Any:
    """Import a name that requires pandas, SciPy or scikit-learn on first use, to start faster."""
    if name in ("datasets", "synthetic"):
        return importlib.import_module(f"mine_ib.{name}")
    if name in _LAZY_MODULES:
        return getattr(importlib.import_module(f"mine_ib.{_LAZY_MODULES[name]}"), name)
    raise AttributeError(f"module 'mine_ib' has no attribute {name!r}")
