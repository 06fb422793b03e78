"""Lists every private name of Keras that kerasmp uses, and every name that it patches.

If a release of Keras lacks a name, only the feature that needs the name stops working.
"""

import functools
import importlib
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
from packaging.version import Version

# The tests have passed on the releases of Keras from the first of these to the second.
OLDEST = "3.12"
NEWEST = "3.16"


class ContractError(RuntimeError):
    """Reports that Keras, or a framework, lacks a name that kerasmp needs."""


class Clause(NamedTuple):
    """Lists the names that kerasmp needs of one class or module, for one purpose.

    Names are separated by spaces. A name that ends in `?` may be missing from an object, because
    Keras creates it only when it is first needed.

    Attributes:
        owner: The class or the module that has the names.
        reads: The private names that kerasmp reads, calls or sets.
        patches: The names that kerasmp intercepts, or gives another value.
        purpose: The feature that needs them.
        only: The backend that has the names, the first release of Keras that has them, or both.
            "hub" marks KerasHub's names, which are used only on objects that have them.
    """

    owner: str
    reads: str
    patches: str = ""
    purpose: str = ""
    only: str = ""

    @property
    def applies(self) -> bool:
        """Says whether the installed Keras and the chosen backend must have these names."""
        return all(map(_is_met, self.only.split()))


# fmt: off
CLAUSES = (
    Clause("Model", "_compile_config? _compile_loss? _compile_metrics? _compute_loss "
           "_resolve_auto_jit_compile _symbolic_build",
           "fit _compile_config?", "On the class: to learn an optimizer's model"),
    Clause("Model", "", "load_weights", "All shapes before any value; on the class, an error"),
    Clause("Model", "", "evaluate predict train_on_batch test_on_batch predict_on_batch",
           "A first batch; the guard; averages"),
    Clause("Model", "", "make_train_function train_function train_step "
           "_get_metrics_result_or_logs", "The training run"),
    Clause("Model", "", "test_function predict_function", "Chunks; to drop them after a new plan"),
    Clause("Model.evaluate", "_use_cached_eval_dataset?", "",
           "A keyword argument: to tell the validation of `fit` from other calls"),
    Clause("Model", "", "_symbolic_build _initial_epoch", "To resume"),
    Clause("Model", "", "_maybe_symbolic_build _autoconvert_optionals",
           "To resume, to keep batches, and to build on several workers", "tensorflow"),
    Clause("Model", "", "_maybe_symbolic_build", "To resume", "jax 3.16"),
    Clause("Model", "", "test_step make_test_function compute_loss compute_metrics", "Chunks"),
    Clause("Model", "", "predict_step", "A new trace after a conversion", "jax"),
    Clause("Model", "", "compiled optimizer? _loss_tracker? _compile_loss? _compile_metrics?",
           "The sandbox"),
    Clause("Model", "", "ddp_model?", "The sandbox; new dtypes", "torch 3.16"),
    Clause("Model", "_get_jax_state _jax_state? _jax_state_synced", only="jax"),
    Clause("Layer", "_build_shapes_dict _call_has_training_arg _convert_input_args _flatten_layers "
           "_inbound_nodes _layers _non_trainable_variables _outbound_nodes _remat_mode "
           "_tracker _trainable _trainable_variables _is_quantized?",
           "call quantized_call rematerialized_call", "Watchers, and the plan's stages"),
    Clause("Layer", "", "get_config save_own_variables load_own_variables load_assets?", "Files"),
    Clause("Model", "", "load_own_variables", "On the class, until a quantized LoRA run is loaded"),
    Clause("Layer", "", "dtype_policy compute_dtype variable_dtype",
           "On the class: the dtypes in the training step"),
    Clause("MultiHeadAttention", "", "_flash_attention", "In a variant, for float32"),
    Clause("MultiHeadAttention", "_masked_softmax _dropout_layer? _return_attention_scores?",
           "_compute_attention", "A fast layer, as for GroupQueryAttention and KerasHub's layers"),
    Clause("KerasHub", "_use_fused_attention_op?", "generate_step fused_attention_op_available "
           "running_on_gpu gpu_supports_fused_attention_op", "Long attention in blocks", "hub"),
    Clause("KerasHub", "", "generate_function", "To drop it after a new plan", "hub"),
    Clause("backend", "ops", only="3.16"),
    Clause("backend.nn", "", "dot_product_attention", "Long attention in blocks"),
    Clause("backend.nn", "_can_use_flash_attention", only="jax"),
    Clause("LSTM", "", "inner_loop", "A fast layer, as for GRU"),
    Clause("Layer", "", "add_loss _losses _loss_ids _losses_override", "The sandbox"),
    Clause("Layer", "", "__setattr__",
           "On the class, during a check: to keep other threads' writes"),
    Clause("Variable", "", "_direct_assign", "To keep other threads' writes"),
    Clause("Layer", "", "add_weight __setattr__", "On the class, inside `quantizing`"),
    Clause("Layer", "", "_track_variables", "Inside `quantizing`, to ignore its reads", "torch"),
    Clause("Dense", "_kernel", "activation lora_enabled _dtype_policy", "In a variant"),
    Clause("Dense", "", "kernel", "On the class, as for EinsumDense: dequantized for other code"),
    Clause("Embedding", "", "embeddings", "On the class: dequantized for other code"),
    Clause("Dense", "_quantized_weight", only="3.16"),
    Clause("QuantizedWeight", "_restore_shape", only="3.16"),
    Clause("EinsumDense", "_adjust_scale_for_dequant?"),
    Clause("Embedding", "_embeddings", "input_dim", "No float table is made"),
    Clause("ReversibleEmbedding", "", "reverse_dtype", "In a variant", "3.13"),
    Clause("Embedding", "", "call", "On the class: a 16-bit table's gradient is summed in float32",
           "jax"),
    Clause("Normalization", "_build_input_shape"),
    Clause("Sequential", "_functional"),
    Clause("Functional", "_inputs_struct _nodes_by_depth _outputs_struct", "_run_through_graph",
           "Segments"),
    Clause("KerasTensor", "_dtype _keras_history? _keras_logits? _keras_mask?"),
    Clause("DTypePolicy", "_compute_dtype _name _source_name? _variable_dtype"),
    Clause("Variable", "_autocast _name _path _shape _validate_shape",
           "assign _maybe_autocast _value _dtype _layout?",
           "Watchers; Keras cannot change a dtype; one process's copy"),
    Clause("Optimizer", "_accumulated_gradients? _backend_apply_gradients _clip_by_norm "
           "_clip_gradients _exclude_from_weight_decay? _filter_empty_gradients "
           "_get_variable_index _iterations _model_variables_moving_average? "
           "_trainable_variables _use_weight_decay _var_key",
           "clipnorm clipvalue global_clipnorm use_ema weight_decay gradient_accumulation_steps "
           "loss_scale_factor _learning_rate add_variable",
           "To turn off what the step does itself; float32 slots"),
    Clause("Optimizer", "_distribution_strategy", only="tensorflow"),
    Clause("LossScaleOptimizer", "", "apply stateless_apply scale_loss build flush record unscale "
           "get_unscaled_gradients", "The sandbox"),
    Clause("Adam", "_momentums _velocities _velocity_hats?"),
    Clause("CompileLoss", "_flat_losses", "call build", "To weigh micro-batches"),
    Clause("CompileMetrics", "_flat_metrics _flat_weighted_metrics"),
    Clause("LossFunctionWrapper", "_fn_kwargs", "call", "Chunks; to weigh micro-batches"),
    Clause("MeanMetricWrapper", "_fn_kwargs", "_fn", "In a variant"),
    Clause("EpochIterator", "_current_iterator _num_batches", "_enumerate_iterator _get_iterator",
           "To resume"),
    Clause("EpochIterator", "_distribute_strategy _distributed_dataset?", only="tensorflow"),
    Clause("ArrayDataAdapter", "_get_iterator _inputs _shuffle", "on_epoch_begin on_epoch_end",
           "To resume"),
    Clause("ArrayDataAdapter", "_epoch", only="3.16"),
    Clause("TorchDataLoaderAdapter", "_dataloader", only="torch"),
    Clause("data_adapter_utils", "PartialBatchList", only="3.16"),
    Clause("H5IOStore", "_h5_entry_path"),
    Clause("Callback", "", "on_train_batch_begin on_train_batch_end", "To resume"),
    Clause("ModelCheckpoint", "_batches_seen_since_last_saving _last_batch_seen"),
    Clause("SwapEMAWeights", "_ema_weights_in_model", "_swap_variables _finalize_ema_values",
           "The wrapper knows the masters"),
    Clause("GLOBAL_STATE_TRACKER", "", "autocast_scope? current_call_ctx? distribution? "
           "dtype_policy? flash_attention? global_seed_generator? name_scope_stack? torch_device?",
           "A second run"),
    Clause("jax.random", "", "uniform normal truncated_normal", "float32 draws", "jax"),
    Clause("reduce_sum_p", "", "bind", "float32 sums", "jax"),
    Clause("backend.random", "", "uniform normal truncated_normal dropout", "float32 draws",
           "torch"),
    Clause("gen_nn_ops", "", "bias_add_grad", "float32 sums", "tensorflow"),
    Clause("gen_math_ops", "", "_sum mean", "float32 sums", "tensorflow"),
    Clause("function_context", "", "make_function_context", "A trace for each plan", "tensorflow"),
    Clause("jax.nn", "", "dot_product_attention softmax",
           "A second run; float16 attention that XLA cannot compile", "jax"),
    Clause("tf.random", "", "shuffle", "To resume, before Keras 3.16", "tensorflow"),
    Clause("gen_random_ops", "", "random_uniform random_standard_normal truncated_normal "
           "random_uniform_int random_shuffle", "The sandbox", "tensorflow"),
    Clause("gen_stateless_random_ops_v2", "", "stateless_random_uniform_v2 "
           "stateless_random_normal_v2 stateless_truncated_normal_v2", "float32 draws",
           "tensorflow"),
    Clause("nn_ops", "", "_dropout", "float32 draws", "tensorflow"),
    Clause("Context", "", "_internal_operation_seed", "The sandbox", "tensorflow"),
    Clause("StrategyExtended", "", "_use_merge_call", "The gradients are summed already",
           "tensorflow"),
    Clause("trainer", "", "reduce_per_replica", "The logs of several workers", "tensorflow"),
    Clause("Graph._thread_local", "", "_variable_creator_stack _distribution_strategy_stack",
           "To check a batch in one process alone", "tensorflow"),
    Clause("torch.distributed", "", "is_initialized", "To check a batch in one process alone",
           "torch"),
    Clause("Function", "", "__call__", "Op by op", "tensorflow"),
    Clause("eager_function_run", "", "functions_run_eagerly", "Op by op", "tensorflow"),
    Clause("eval_frame", "", "_callback_from_stance", "Op by op", "torch"),
    Clause("torch.optim.Optimizer", "", "step", "The sandbox", "torch"),
)
# fmt: on

_NAMES = [(c, word) for c in CLAUSES for word in f"{c.reads} {c.patches}".split()]
_MADE_LATE = {word[:-1] for _, word in _NAMES if word.endswith("?")}
_PATCHED = {word.rstrip("?") for clause in CLAUSES for word in clause.patches.split()}


def imported(module: str, name: str) -> Any:
    """Returns a private name from a module.

    If the name is gone, this returns a placeholder that raises a `ContractError` when it is used.
    So the import of kerasmp still works, and only the feature that needs the name fails.
    """
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):

        def refuse(*_: Any, **__: Any) -> None:
            raise broken(module, name)

        uses = dict.fromkeys(("__call__", "__getattr__", "__instancecheck__"), refuse)
        return type("Missing", (type,), uses)(name, (), {})


@functools.cache
def has(name: str) -> bool:
    """Says whether the installed Keras has a name, on the chosen backend.

    The answer comes from the contract, which says in which releases and backends each name exists.
    """
    clauses = [clause for clause, word in _NAMES if word.rstrip("?") == name]
    if not clauses:
        raise KeyError(name)
    return any(clause.applies for clause in clauses)


def once_made(owner: Any, name: str) -> Any:
    """Returns an attribute that Keras creates when it is first needed, or None until then."""
    if name not in _MADE_LATE:
        raise KeyError(name)
    return getattr(owner, name, None)


def require(owner: str, instance: Any, feature: str = "this feature") -> None:
    """Raises unless the instance has all the names that kerasmp reads from its class.

    Patched names are left out, because `require_patchable` checks each one when it is patched.
    """
    if instance is None:
        return
    for name in names_of(owner):
        if not (name in _PATCHED or hasattr(instance, name)):
            raise broken(owner, name, feature)


@functools.cache
def names_of(owner: str) -> list[str]:
    """Returns the names that the owner must have from the start, on this release and backend."""
    return [word for c, word in _NAMES if c.owner == owner and c.applies and word[-1] != "?"]


def require_patchable(target: Any, names: Iterable[str]) -> None:
    """Raises unless the target has each name, and the contract lists it as a patch point."""
    if inspect.ismodule(target) and target.__name__ in ("gc", "random", "numpy.random"):
        return
    for name in names:
        if not (name in _MADE_LATE or name in vars(target) or hasattr(target, name)):
            raise broken(target, name)
        if name not in _PATCHED:
            raise ContractError(f"{name!r} is not among the patch points of `contract.CLAUSES`.")


def broken(owner: Any, name: str, feature: str = "this feature") -> ContractError:
    kind = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
    return ContractError(
        f"kerasmp needs `{kind}.{name}` for {feature}, and Keras {keras.__version__} on "
        f"{keras.backend.backend()} does not have it. Upgrade kerasmp, or install a Keras from "
        f"{OLDEST} to {NEWEST}."
    )


def _is_met(condition: str) -> bool:
    """Says whether one word of a clause's `only` holds: a backend's name, or a first release."""
    if condition[0].isdigit():
        # A pre-release counts as the release that it leads to.
        return Version(keras.__version__).release >= Version(condition).release
    return condition == keras.backend.backend()
