"""The base class of the models, whose `fit` validates its data and selects fast settings."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import keras
from keras import ops
from keras.callbacks import Callback, History
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from mine_ib.data import input_checks
from mine_ib.data.batching import count_rows, to_keras_input
from mine_ib.ops.sampling import NoiseSource
from mine_ib.saving.serialization import SerializableMixin
from mine_ib.training import execution, invalid_batches, step_fusion
from mine_ib.training.callback_utils import merge_callbacks
from mine_ib.training.data_adapter import ArrayDataset, count_steps
from mine_ib.training.execution import ExecutionConfig
from mine_ib.training.fit_options import FitOptions
from mine_ib.utils.checks import check_count
from mine_ib.utils.keras_internals import flatten_layers, is_validation_call
from mine_ib.utils.tensors import Nest, Tensor

_FUNCTION_NAMES = ("train_function", "test_function", "predict_function")


class HasBeta(Protocol):
    """The part of `bottleneck.beta_state.BetaState` that a `Trainer` uses."""

    step: keras.Variable
    on_controller_change: Callable[[], None] | None

    def get_beta(self) -> float: ...

    def set_beta(self, beta: float | Schedule) -> None: ...

    def sync_controller(self) -> None: ...


class _CompileState:
    """The state since `compile`, in a plain object so that Keras neither tracks nor saves it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.config = ExecutionConfig(1, False)
        self.validation_steps = 0.0  # The total of all calls of `fit`, including a running one.
        self.expected_steps = 0
        self.functions: dict[ExecutionConfig, list[Any]] = {}


def _bind_arguments(method: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    arguments = inspect.signature(method).bind(*args, **kwargs).arguments
    return {**arguments.pop("kwargs", {}), **arguments, "x": to_keras_input(arguments.get("x"))}


class Trainer(SerializableMixin, keras.Model):
    """A `keras.Model` with a β, which selects XLA and the steps per execution for each call.

    A subclass passes its `BetaState` to `_attach_beta_state` in its constructor.
    """

    train_function: Any
    steps_per_execution: int
    jit_compile: bool
    run_eagerly: bool

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fault_counter = invalid_batches.InvalidBatchCounter()  # A path in stored files.
        self._compile_state = _CompileState({})

    def _attach_beta_state(self, state: HasBeta) -> None:
        state.on_controller_change = self._retrace_functions
        # A second attribute that refers to the layer would change its path in stored files.
        self._get_beta_state = lambda: state

    @property
    def beta(self) -> float:
        """The current β, without the warm-up. It can be set to a number or a schedule.

        Replacing one number with another does not recompile the training step.
        """
        return self._get_beta_state().get_beta()

    @beta.setter
    def beta(self, value: float | Schedule) -> None:
        self._get_beta_state().set_beta(value)

    @property
    def step_count(self) -> int:
        """The number of training steps so far, including skipped ones."""
        return int(self._get_beta_state().step.numpy())

    @property
    def fused_steps(self) -> int:
        """The number of steps of the running `fit` that a callback sees as one batch."""
        return self._compile_state.config.fused_steps

    def _compile(self, optimizer: Any, user_optimizers: dict[str, Any], **kwargs: Any) -> None:
        """Compile with the combined `optimizer`, and keep the user's arguments for saving."""
        arguments = {"steps_per_execution": "auto", "jit_compile": "auto", **kwargs}
        self._compile_state = _CompileState({**arguments, **user_optimizers})
        if arguments["steps_per_execution"] == "auto":
            arguments["steps_per_execution"] = 1
        check_count("steps_per_execution", arguments["steps_per_execution"])
        super().compile(optimizer=optimizer, **arguments)

    def get_compile_arguments(self) -> dict[str, Any]:
        """Return the arguments of `compile`, with the user's optimizers."""
        return self._compile_state.arguments

    def get_compile_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(self.get_compile_arguments())

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built:
            self.optimizer.build(self.trainable_variables)

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.build(config["input_shape"])  # Keras's implementation suppresses build errors.

    def quantize(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.quantize`. It replaces variables, so it also resets the optimizers."""
        with self._recompile_if_variables_change():
            return super().quantize(*args, **kwargs)

    def load_own_variables(self, store: Any) -> None:
        with self._recompile_if_variables_change():  # A quantized file quantizes the sublayers.
            super().load_own_variables(store)

    @contextlib.contextmanager
    def _recompile_if_variables_change(self) -> Iterator[None]:
        old_variables = self.variables
        yield
        if list(map(id, old_variables)) == list(map(id, self.variables)):
            return
        self._retrace_functions()
        if self.compiled:
            arguments = {
                name: type(value).from_config(value.get_config())
                if isinstance(value, keras.optimizers.Optimizer)
                else value
                for name, value in self._compile_state.arguments.items()
            }
            self.compile(**arguments)
            self.optimizer.build(self.trainable_variables)

    def set_expected_steps(self, steps: int) -> None:
        """Declare the total `steps` of many short `fit` calls, which decides whether to use XLA."""
        self._compile_state.expected_steps = steps

    def fit(self, *args: Any, **kwargs: Any) -> History:
        """As `keras.Model.fit`."""
        return self._run_fit(self._prepare_fit(FitOptions.from_arguments(*args, **kwargs)))

    def _prepare_fit(self, options: FitOptions) -> FitOptions:
        """Validate the data, build the model, and resolve `validation_split` and `batch_size`."""
        if options.has_arrays:
            options = options.apply_validation_split()
        self._check_data(options.x, options.y, options.sample_weight)
        x = self._adapt_to_data(options.x, options.y)
        if options.validation_arrays:
            self._check_data(*options.validation_arrays)
        if options.batch_size == 1 or (options.has_arrays and count_rows(x) < 2):
            raise ValueError(
                "Mutual information is estimated across the samples of a batch, so training needs "
                f"at least 2 samples per batch. Received: batch_size={options.batch_size}"
            )
        batch_size = options.array_batch_size if options.has_arrays else options.batch_size
        return dataclasses.replace(options, x=x, batch_size=batch_size)

    def _run_fit(self, options: FitOptions, callbacks: Sequence[Callback] = ()) -> History:
        """Train on the result of `_prepare_fit`. `callbacks` run before those in `options`."""
        self.fault_counter.reset_counts()
        self._compile_state.validation_steps += options.total_validation_steps
        config = self._select_fit_config(options)
        callbacks = [invalid_batches.InvalidBatchCheck(), *callbacks]
        if config.fuses_batches:  # Lets the pipeline run ahead by one call of the train function.
            options = dataclasses.replace(options, x=options.x.prefetch(config.steps_per_execution))
        if config.fused_batch_size:
            callbacks.append(step_fusion.StepCountCheck(int(options.epoch_steps)))
        for callback in callbacks:
            callback.set_model(self)  # Keras does not do this for a user's `CallbackList`.
        merged = merge_callbacks(callbacks, options.callbacks, options.verbose, config.fused_steps)
        if options.has_arrays and options.shuffle != "batch":
            options = self._convert_to_datasets(options, config.fused_steps)
        with self._use_execution_config(config):
            return super().fit(**vars(dataclasses.replace(options, callbacks=merged)))

    def uses_xla_on_one_device(self, options: FitOptions) -> bool:
        """Whether `fit` would compile its step for `options`, and not distribute it."""
        is_distributed = self._count_replicas() > 1 or keras.distribution.distribution() is not None
        is_compiled = self._select_fit_config(options).jit_compile and not self.run_eagerly
        return is_compiled and not is_distributed and keras.backend.backend() != "torch"

    def _select_fit_config(self, options: FitOptions) -> ExecutionConfig:
        steps_per_execution = execution.select_steps_per_execution(
            options.callbacks, options.steps_per_epoch, options.validation_steps
        )
        # Earlier steps count, so that a resumed fit selects the config of an uninterrupted one.
        total_steps = self.step_count + options.remaining_epochs * options.epoch_steps
        total_steps = max(total_steps, self._compile_state.expected_steps)
        total_steps *= max((options.batch_size or 1) / execution.REFERENCE_BATCH_SIZE, 1)
        config = self._select_config(steps_per_execution, options.x, total_steps)
        can_fuse = self._is_automatic("steps_per_execution") and keras.backend.backend() != "torch"
        can_fuse = can_fuse and config.jit_compile
        if (
            can_fuse
            and (count := execution.count_fused_batches(options, config.steps_per_execution)) > 1
        ):
            return ExecutionConfig(count, True, fuses_batches=True)
        fused_steps = execution.count_fused_steps(options) if can_fuse else 1
        if fused_steps == 1:
            return config
        # With steps_per_execution=1, TensorFlow would retrace for a short last batch.
        has_short_batch = options.epoch_rows % options.array_batch_size
        steps_per_execution = min(steps_per_execution, 2) if has_short_batch else 1
        return ExecutionConfig(steps_per_execution, True, options.batch_size, fused_steps)

    def _convert_to_datasets(self, options: FitOptions, fused_steps: int) -> FitOptions:
        """Replace arrays with datasets whose shuffle seed is the state of the model's noise.

        That state is seeded and saved, so a resumed fit continues with the same sample order.
        """
        dataset = ArrayDataset(
            (options.x, options.y, options.sample_weight),
            fused_steps * options.array_batch_size,
            self.get_shuffle_seed_state().numpy if options.shuffle else None,
            options.steps_per_epoch and math.ceil(options.steps_per_epoch / fused_steps),
            options.epoch_rows,
        )
        validation_batch_size = options.validation_batch_size or options.array_batch_size
        arrays = options.validation_arrays
        if arrays and input_checks.is_array_data(arrays[0]):
            validation = ArrayDataset(arrays, validation_batch_size, None, options.validation_steps)
            options = dataclasses.replace(
                options, validation_data=validation.to_backend_dataset(), validation_steps=None
            )
        return dataclasses.replace(
            options,
            x=dataset.to_backend_dataset(),
            y=None,
            sample_weight=None,
            batch_size=None,
            steps_per_epoch=None,
            shuffle=False,
            validation_batch_size=validation_batch_size,
        )

    def get_shuffle_seed_state(self) -> keras.Variable:
        """Return the variable whose value at the start of an epoch seeds the sample order."""
        return self._list_noise_sources()[0].training_generator.state

    def _list_noise_sources(self) -> list[NoiseSource]:
        return [layer for layer in flatten_layers(self) if isinstance(layer, NoiseSource)]

    def _adapt_to_data(self, x: Any, y: Nest) -> Any:
        """A hook that may read the training data. It returns `x` with no batch consumed."""
        return x

    def make_train_function(self, force: bool = False) -> None:
        config = self._compile_state.config
        if self.train_function is not None and not force:
            return
        if config.fuses_batches:
            self.train_function = step_fusion.make_dataset_train_function(self)
        elif config.fused_batch_size:
            self.train_function = step_fusion.make_train_function(self, config.fused_batch_size)
        else:
            super().make_train_function(force)

    def make_test_function(self, force: bool = False) -> None:
        run_eagerly = self.run_eagerly
        self.run_eagerly = run_eagerly or self._compile_state.config.is_eager
        super().make_test_function(force)
        self.run_eagerly = run_eagerly

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`. Each call samples the same noise."""
        arguments = _bind_arguments(super().evaluate, *args, **kwargs)
        for noise_source in self._list_noise_sources():
            noise_source.reset_evaluation_generator()
        if is_validation_call(arguments):
            self.check_invalid_batches()
            config = self._select_validation_config(arguments["x"])
        else:
            self._check_data(arguments["x"], arguments.get("y"), arguments.get("sample_weight"))
            config = self._select_inference_config(arguments)
            callbacks = arguments.get("callbacks")
            arguments["callbacks"] = merge_callbacks([], callbacks, arguments.get("verbose"))
        with self._use_execution_config(config):
            result = super().evaluate(**arguments)
        self.check_invalid_batches()
        return result

    def predict(self, x: Nest, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.predict`."""
        arguments = _bind_arguments(super().predict, x, *args, **kwargs)
        with self._use_execution_config(self._select_inference_config(arguments)):
            return super().predict(**arguments)

    def train_on_batch(self, x: Nest, y: Nest = None, *args: Any, **kwargs: Any) -> Any:
        self._check_data(x, y, None)
        self._adapt_to_data(x, y)
        return self._run_on_batch(super().train_on_batch, x, y, *args, **kwargs)

    def test_on_batch(self, x: Nest, y: Nest = None, *args: Any, **kwargs: Any) -> Any:
        self._check_data(x, y, None)
        return self._run_on_batch(super().test_on_batch, x, y, *args, **kwargs)

    def predict_on_batch(self, x: Nest) -> Any:
        with self._use_execution_config(self._select_batch_config(x)):
            return super().predict_on_batch(x)

    def _run_on_batch(self, method: Callable[..., Any], x: Nest, *args: Any, **kwargs: Any) -> Any:
        with self._use_execution_config(self._select_batch_config(x)):
            result = method(x, *args, **kwargs)
        self.check_invalid_batches()
        return result

    def check_invalid_batches(self, is_final: bool = True) -> None:
        """Raise or warn about the batches that were skipped since the last final check."""
        self.fault_counter.check_counts(self._describe_valid_labels(), is_final)

    def _describe_valid_labels(self) -> str:
        return ""

    def build_for_data(self, x: Nest, y: Nest = None) -> None:
        """Create the weights and any optimizer variables for arrays `x` and `y`, or a dataset."""
        if hasattr(x, "element_spec"):
            x = keras.utils.unpack_x_y_sample_weight(x.element_spec)[0]
        if not all(hasattr(a, "shape") for a in keras.tree.flatten(x)):
            return  # For a generator or a loader, Keras builds the model from the first batch.
        strategy = getattr(self, "distribute_strategy", None)  # Only TensorFlow has one.
        with strategy.scope() if strategy else contextlib.nullcontext():
            if not self.built:
                self.build(keras.tree.map_structure(lambda a: (None, *a.shape[1:]), x))
            if self.compiled and not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)

    def _check_data(self, x: Nest, y: Nest, sample_weight: Nest) -> None:
        if input_checks.is_array_data(x):
            if not count_rows(x):
                raise ValueError("`x` has no rows.")
            input_checks.check_finite(x=x, y=y, sample_weight=sample_weight)
        self.build_for_data(x)

    def _is_automatic(self, argument_name: str) -> bool:
        return self._compile_state.arguments.get(argument_name, "auto") == "auto"

    def _select_config(self, steps_per_execution: int, x: Nest, steps: float) -> ExecutionConfig:
        """Resolve the "auto" arguments of `compile` for a call that runs `steps` steps on `x`."""
        if not self._is_automatic("steps_per_execution"):
            steps_per_execution = self.steps_per_execution
        elif self.run_eagerly or self._count_replicas() > 1:
            steps_per_execution = 1  # Keras's multi-step loop fails under MirroredStrategy.
        if self._is_automatic("jit_compile"):
            return ExecutionConfig(steps_per_execution, execution.is_xla_beneficial(self, x, steps))
        return ExecutionConfig(steps_per_execution, self.jit_compile)

    def _select_validation_config(self, x: Nest) -> ExecutionConfig:
        """Trace or compile the validation step only if the steps of all fits repay it."""
        steps = self._compile_state.validation_steps
        jit_compile = self._select_config(1, x, steps).jit_compile
        is_eager = False
        if keras.backend.backend() == "tensorflow" and self._count_replicas() == 1:
            is_eager = steps < execution.TRACE_THRESHOLD
            jit_compile = (
                jit_compile and not is_eager and execution.is_xla_beneficial(self, x, steps)
            )
        # `fit` has already grouped the validation batches by `steps_per_execution`.
        return ExecutionConfig(self.steps_per_execution, jit_compile, is_eager=is_eager)

    def _select_inference_config(self, arguments: dict[str, Any]) -> ExecutionConfig:
        steps = arguments.get("steps")
        return self._select_config(
            execution.select_steps_per_execution(arguments.get("callbacks"), steps),
            arguments["x"],
            count_steps(arguments["x"], arguments.get("batch_size"), steps),
        )

    def _select_batch_config(self, x: Nest) -> ExecutionConfig:
        # With steps_per_execution > 1, Keras on JAX would treat each sample as a batch.
        return self._select_config(1, x, math.inf)._replace(steps_per_execution=1)

    @contextlib.contextmanager
    def _use_execution_config(self, config: ExecutionConfig) -> Iterator[None]:
        self._get_beta_state().sync_controller()
        previous = self._swap_execution_config(config)
        try:
            yield
        finally:
            self._swap_execution_config(previous)

    def _swap_execution_config(self, config: ExecutionConfig) -> ExecutionConfig:
        """Activate `config` and its cached functions. Cache and return the previous config."""
        state = self._compile_state
        # `compile` sets these two attributes, and so may a user.
        previous = state.config._replace(
            steps_per_execution=self.steps_per_execution, jit_compile=self.jit_compile
        )
        state.functions[previous] = [getattr(self, name) for name in _FUNCTION_NAMES]
        state.config = config
        self.steps_per_execution = config.steps_per_execution
        self.jit_compile = config.jit_compile
        functions = state.functions.get(config, [None] * len(_FUNCTION_NAMES))
        for name, function in zip(_FUNCTION_NAMES, functions, strict=True):
            setattr(self, name, function)
        return previous

    def _retrace_functions(self) -> None:
        self._compile_state.functions.clear()
        for name in _FUNCTION_NAMES:
            if getattr(self, name) is not None:  # If a callback calls this, it is still in use.
                getattr(self, f"make_{name}")(force=True)

    def _count_replicas(self) -> int:
        strategy = getattr(self, "distribute_strategy", None)
        return strategy.num_replicas_in_sync if strategy else 1

    def _log_batch(
        self,
        values: dict[keras.metrics.Mean, Tensor],
        size: Tensor,
        training: bool,
        **flags: Tensor,
    ) -> Tensor:
        """Count a batch of `size` samples, log `values` if it is valid, and return its validity.

        A batch is invalid if one of `flags` is true, or if a value is not finite.
        """
        flags["overflow"] = ops.logical_not(ops.isfinite(sum(values.values())))
        is_single_row = ops.logical_and(training, ops.equal(size, 1))
        self.fault_counter.record_flags(batches=True, single_row=is_single_row, **flags)
        is_valid = ops.logical_not(ops.any(ops.stack(list(flags.values()))))
        weight = ops.cast(is_valid, "float32") * ops.cast(size, "float32")
        for tracker, value in values.items():
            tracker.update_state(ops.where(is_valid, ops.stop_gradient(value), 0.0), weight)
        return is_valid
