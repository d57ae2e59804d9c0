"""The parameters, training and inference that the table classifier and regressor have in common."""

import copy
import dataclasses
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin, is_classifier
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted

from mine_ib.data.preprocessing import TabularPreprocessor
from mine_ib.data.schema import Schema, find_table_groups, is_dataframe
from mine_ib.evaluation.result import Information
from mine_ib.fairness.certificate import Leakage
from mine_ib.fairness.splits import compute_certification_fraction, unpack_holdout
from mine_ib.models.information_bottleneck import InformationBottleneck
from mine_ib.models.mlp import ModelConfig
from mine_ib.saving import atomic_io
from mine_ib.tabular import arguments, description, fair_fit, head
from mine_ib.tabular.backbone_fit import FittedBackbone, fit_backbone
from mine_ib.tabular.certified_preprocessor import CertifiedPreprocessor
from mine_ib.tabular.ensemble import MAX_BATCH_VALUES, TableBackbone
from mine_ib.tabular.ensemble_training import EnsembleConfig
from mine_ib.tabular.trend import remove_clipping
from mine_ib.training import model_cache
from mine_ib.utils.checks import check_count, check_number
from mine_ib.utils.tensors import to_numpy

DEFAULT_MAX_GAP = 0.1
"""A common tolerance for demographic parity, which a few thousand rows can certify."""

MIN_BATCH_SIZE = 64
"""The lower limit of the inference batch size, so that very wide tables are still vectorised."""


@dataclasses.dataclass(eq=False, repr=False)
class TableEstimator(TransformerMixin, BaseEstimator):
    """A `TableBackbone` followed by a bottleneck head. The subclasses document the parameters."""

    beta: float | None = None
    target_rate: float | None = None
    _: dataclasses.KW_ONLY
    max_gap: float | None = None
    hide_weight: float | None = None
    given_label: bool = False
    kinds: dict[Any, str] | None = None
    hidden: tuple[int, ...] = (64, 64)
    latent_dim: int | None = None
    regularization: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    dropout: float = 0.0
    encoder: str = "gaussian"
    penalty: str = "mine"
    critic: str | None = None
    random_state: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.non_deterministic = True  # `transform` draws new noise, whatever `random_state` is.
        tags.transformer_tags.preserves_dtype = []
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        sensitive_features: Any = None,
        certify_on: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sensitive_features_val: Any = None,
        groups_val: Any = None,
        schema: Schema | None = None,
    ) -> Self:
        """Train the backbone and the head. Hyperparameters are cross-validated within `X`.

        Args:
            X: A DataFrame or an array. Cells may be numbers, text, times, vectors or missing.
            y: The target of each row.
            sample_weight: The weight of each row.
            groups: Ids of dependent rows, which are assigned to the same fold. By default
                duplicates and autocorrelated rows are detected. False declares all independent.
            sensitive_features: The sensitive attribute. Several columns form intersectional groups,
                and a continuous column is binned.
            certify_on: The certification set, as `(X, sensitive_features)` or
                `(X, y, sensitive_features)`, from the distribution of `X`. By default it is held
                out from `X`.
            X_val: The certification set's inputs, instead of `certify_on`. A `Pipeline` transforms
                them as it does `X`, and they may follow another distribution.
            y_val: The targets of `X_val`, which `given_label` requires.
            sensitive_features_val: The sensitive attribute of `X_val`.
            groups_val: The `groups` of `X_val`.
            schema: The column types, such as another estimator's `schema_`.

        Returns:
            The estimator. If the fit raises, the estimator keeps its previous state.
        """
        holdout = certify_on
        if X_val is not None:
            if certify_on is not None:
                raise ValueError("Pass `certify_on` or `X_val`, not both.")
            holdout = {"x": X_val, "y": y_val, "groups": groups_val}
            holdout["sensitive_features"] = sensitive_features_val
        is_fair = sensitive_features is not None
        if not is_fair and any(v is not None for v in (self.max_gap, self.hide_weight, holdout)):
            raise ValueError(
                "`max_gap`, `hide_weight` and a certification set require `sensitive_features`."
            )

        fitted = copy.copy(self)
        frame = arguments.to_table(X)
        y = fitted._fit_targets(y)
        check_consistent_length(frame, y)
        weights = fitted._compute_weights(y, sample_weight)
        schema = schema or arguments.infer_schema(X, frame, self.kinds)
        table = fair_fit.SensitiveTable(frame, y, sensitive_features, groups)
        with model_cache.lock:
            if is_fair:
                stages = fitted._fit_fair_stages(schema, table, weights, holdout, X_val is None)
            else:
                stages = fitted._fit_stages(schema, table, weights)
            fitted._assemble_model(*stages, has_names=is_dataframe(X))
        self.__dict__ = fitted.__dict__
        return self

    def _fit_stages(
        self, schema: Schema, table: fair_fit.SensitiveTable, weights: np.ndarray
    ) -> tuple[FittedBackbone, InformationBottleneck, ModelConfig]:
        """Train the backbone, then the head. Return both, and the head's config."""
        frame, y, _, groups = table
        group_ids = find_table_groups(schema, frame, y, groups).ids
        config = self.make_head_config(self._class_count)
        rng = self._make_rng()
        ensemble_config = self.make_ensemble_config()
        fitted = fit_backbone(
            schema, frame, y, self._class_count, group_ids, weights, ensemble_config, rng
        )
        model, self.history_ = head.fit_head(
            config, self.beta, self.target_rate, fitted, weights, rng
        )
        return fitted, model, config

    def _fit_fair_stages(
        self,
        schema: Schema,
        table: fair_fit.SensitiveTable,
        weights: np.ndarray,
        holdout: Any,
        check_distribution: bool,
    ) -> tuple[FittedBackbone, InformationBottleneck, ModelConfig]:
        """As `_fit_stages`, and certify the head on `holdout` or on rows held out from `table`."""
        if self.given_label and not self._class_count:
            raise ValueError("`given_label` requires class labels, and this is a regression.")
        data = table.to_grouped_data(schema, self.given_label)
        config = self.make_head_config(self._class_count, data.sensitive.group_count)
        certification = None
        if holdout is not None:
            fields = unpack_holdout(holdout, "certify_on", self.given_label)
            certification = fair_fit.SensitiveTable(
                arguments.align_columns(fields["x"], schema, True, type(self).__name__),
                self._encode_targets(fields["y"]) if self.given_label else None,
                fields["sensitive_features"],
                False if table.groups is False and fields["groups"] is None else fields["groups"],
            ).to_grouped_data(schema, self.given_label, data.sensitive.schema)
            if check_distribution:
                fair_fit.check_same_distribution(schema, data.x, certification.x)
        is_training, certification = fair_fit.split_table(
            schema, data, certification, config.max_gap
        )

        training = data.take(is_training)
        weights = weights[is_training]
        rng = self._make_rng()
        fitted = fit_backbone(
            schema.restrict_levels(training.x),
            training.x,
            table.y[is_training],
            self._class_count,
            training.relations.ids,
            weights,
            self.make_ensemble_config(),
            rng,
            training.sensitive,
        )
        preprocessor = CertifiedPreprocessor.from_splits(
            fitted.preprocessor, training, fitted.folds, certification.x
        )
        fitted = fitted._replace(preprocessor=preprocessor)
        model = head.initialize_head(config, self.beta, self.target_rate, rng)
        self.history_ = fair_fit.fit_head(
            model, config, fitted, training, certification, weights, rng
        )
        return fitted, model, config

    def _assemble_model(
        self,
        fitted: FittedBackbone,
        head_model: InformationBottleneck,
        config: ModelConfig,
        has_names: bool,
    ) -> None:
        classes = getattr(self, "classes_", None)
        description.write_description(fitted, self._export_params(), classes, has_names)
        config = dataclasses.replace(config, target_moments=fitted.target_moments)
        model = head.attach_backbone(fitted.backbone, head_model, config, fitted.preprocessor.width)
        self._set_model(model, description.read_description(model))

    def _set_model(self, model: InformationBottleneck, content: dict[str, Any]) -> None:
        """Set the fitted attributes from `model` and the `content` of its description."""
        self.model_ = model
        self.inputs_ = TabularPreprocessor.from_dict(content["inputs"])
        if self._backbone.trend is not None:
            self.inputs_ = remove_clipping(self.inputs_)
        if model.hiding:
            group_schema = model.hiding.record.schema
            self.inputs_ = CertifiedPreprocessor.from_stored(content["inputs"], group_schema)
        self.choices_ = content["choices"]
        self.schema_ = self.inputs_.schema
        self.beta_ = model.beta
        self.n_features_in_ = len(self.schema_.columns)
        self.__dict__.pop("feature_names_in_", None)
        if content["has_names"]:
            self.feature_names_in_ = np.array([c.name for c in self.schema_.columns], object)

    @property
    def _backbone(self) -> TableBackbone:
        backbone = description.find_backbone(self.model_)
        assert backbone is not None
        return backbone

    @property
    def certificate_(self) -> Leakage | None:
        return self.model_.certificate

    @property
    def effective_max_gap(self) -> float | None:
        """The `max_gap` that applies when `fit` receives `sensitive_features`."""
        is_default = self.max_gap is None and self.hide_weight is None
        return DEFAULT_MAX_GAP if is_default else self.max_gap

    def compute_certification_fraction(
        self, schema: Schema, table: fair_fit.SensitiveTable
    ) -> float:
        """The fraction of `table` that `fit` would hold out to certify `effective_max_gap`."""
        data = table.to_grouped_data(schema, self.given_label)
        return compute_certification_fraction(data, self.effective_max_gap)

    def make_head_config(self, class_count: int | None, group_count: int = 0) -> ModelConfig:
        """The head's config, for `group_count` sensitive groups. Invalid parameters raise here."""
        options = {n: getattr(self, n) for n in ("latent_dim", "encoder", "penalty", "critic")}
        if group_count:
            options |= {"hide_weight": self.hide_weight, "given_label": self.given_label}
            options["max_gap"] = self.effective_max_gap
        config = head.make_config(class_count, group_count, self.target_rate is not None, **options)
        config(self.beta, self.target_rate)  # The model's constructor validates the options.
        return config

    def make_ensemble_config(self) -> EnsembleConfig:
        """The backbone's config. Invalid parameters raise here."""
        options: dict[str, Any] = {}
        if self.regularization is not None:
            options["regularization"] = check_number("regularization", self.regularization)
        if self.epochs is not None:
            options["epochs"] = check_count("epochs", self.epochs)
        if self.batch_size is not None:
            options["batch_size"] = check_count("batch_size", self.batch_size, 2)
        if self.learning_rate is not None:
            options["learning_rate"] = check_number("learning_rate", self.learning_rate, above=True)
        hidden = tuple(check_count("hidden", width) for width in self.hidden)
        if (dropout := check_number("dropout", self.dropout)) >= 1:
            raise ValueError(f"`dropout` must be under 1. Received: dropout={self.dropout}")
        return EnsembleConfig(hidden, dropout, **options)

    def _make_rng(self) -> np.random.Generator:
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31))

    def align_columns(self, X: Any) -> pd.DataFrame:
        """Convert `X` to a DataFrame with the column names of the training data."""
        check_is_fitted(self, "model_")
        has_names = hasattr(self, "feature_names_in_")
        return arguments.align_columns(X, self.schema_, has_names, type(self).__name__)

    def transform(
        self,
        X: Any,
        *,
        sample: bool = True,
        seed: int | None = None,
        accept_gap: float | None = None,
    ) -> np.ndarray:
        """Sample one code for each row. `information` and `leakage` bound these codes.

        Args:
            X: Rows with the training columns, in any order if they have names.
            sample: False gives the code without noise, which no bound covers.
            seed: Makes the noise reproducible. Anyone who knows the seed can subtract the noise.
            accept_gap: The highest certified gap to accept, after a fit that missed `max_gap`.

        Returns:
            An array of shape (rows, latent_dim).
        """
        frame = self.align_columns(X)
        batch_size = max(MAX_BATCH_VALUES // self._backbone.scorer.row_size, MIN_BATCH_SIZE)
        matrix = self.inputs_(frame) if sample else self.inputs_.transform(frame)
        return self.model_.encode(
            matrix, sample=sample, batch_size=batch_size, seed=seed, accept_gap=accept_gap
        )

    def _predict_outputs(
        self, X: Any, sample: bool | None, seed: int | None, accept_gap: float | None
    ) -> np.ndarray:
        """The decoder's output. By default only a model with a sensitive attribute samples."""
        check_is_fitted(self, "model_")
        sample = self.model_.hiding is not None if sample is None else sample
        # After `set_output`, `transform` may return a DataFrame.
        codes = np.asarray(self.transform(X, sample=sample, seed=seed, accept_gap=accept_gap))
        return to_numpy(self.model_.decode(codes)).astype(float)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self, "model_")
        return np.array([f"z{index}" for index in range(self.model_.encoder.latent_dim)], object)

    def information(
        self, X: Any, y: Any = None, *, groups: Any = None, **options: Any
    ) -> Information:
        """As `InformationBottleneck.information`. `X` must be held out from `fit`."""
        frame = self.align_columns(X)
        y = None if y is None else self._encode_targets(y)
        options["groups"] = find_table_groups(self.schema_, frame, y, groups)
        return self.model_.information(self.inputs_.transform(frame), y, **options)

    def leakage(
        self, X: Any, y: Any = None, *, sensitive_features: Any, groups: Any = None, **options: Any
    ) -> Leakage:
        """As `InformationBottleneck.leakage`. `X` must be held out from `fit`."""
        frame = self.align_columns(X)
        y = None if y is None else self._encode_targets(y)
        # The matrix encodes a column several times, so dependent rows are detected on the table.
        table = fair_fit.SensitiveTable(frame, y, sensitive_features, groups)
        options["groups"] = table.to_grouped_data(self.schema_, False).relations
        return self.model_.leakage(
            self.inputs_.transform(frame), y, sensitive_features=sensitive_features, **options
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one `.keras` file, which holds the schema as JSON and no pickle."""
        check_is_fitted(self, "model_")
        if Path(path).suffix != ".keras":
            raise ValueError(f"`path` must end in .keras. Received: {os.fspath(path)}")
        with atomic_io.write_atomically(Path(path)) as temporary_path:
            self.model_.save(temporary_path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a file from `save`, or the run directory of `mine-ib train` on a table."""
        file = Path(path, "model.keras") if Path(path).is_dir() else Path(path)
        model = atomic_io.load_model(file)
        content = description.read_description(model)
        if not content or is_classifier(cls()) != (content["classes"] is not None):
            raise ValueError(f"{file} does not hold a {cls.__name__}.")
        return cls.from_model(model)

    @classmethod
    def from_model(cls, model: InformationBottleneck) -> Self:
        """Restore the fitted estimator whose `model_` is `model`."""
        content = description.read_description(model)
        settings = content["settings"] | {"hidden": tuple(content["settings"]["hidden"])}
        if isinstance(settings.get("class_weight"), list):
            settings["class_weight"] = dict(settings["class_weight"])
        estimator = cls(**settings)
        estimator._set_model(model, content)
        if content["classes"] is not None:
            estimator.classes_ = np.array(content["classes"])
        return estimator

    @property
    def _class_count(self) -> int | None:
        return len(self.classes_) if hasattr(self, "classes_") else None

    def _export_params(self) -> dict[str, Any]:
        """`get_params()` for JSON, which has no NumPy integers and only strings as keys."""
        params = self.get_params()
        if isinstance(params.get("class_weight"), dict):
            params["class_weight"] = list(params["class_weight"].items())
        return params

    def _compute_weights(self, y: np.ndarray, sample_weight: Any) -> np.ndarray:
        return arguments.normalize_weights(sample_weight, len(y))

    def _fit_targets(self, y: Any) -> np.ndarray:
        return self._encode_targets(y)

    def _encode_targets(self, y: Any) -> np.ndarray:
        y = arguments.to_target_vector(y)
        return check_array(y, ensure_2d=False, dtype=float, input_name="y")
