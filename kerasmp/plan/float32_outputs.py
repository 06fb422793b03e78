"""Makes the plan that gives a 16-bit model float32 outputs, and changes nothing else.

`compile` applies it. In 16 bits a final sigmoid saturates, a prediction cannot exceed 65,504, and a
metric rounds class ids.
"""

from kerasmp._internal import formats
from kerasmp._keras import layer_tree
from kerasmp._keras.layer_tree import Layers, layer_paths
from kerasmp._keras.layers import computing_in_float32, is_graph
from kerasmp.plan import dtype_mismatches, float32_rules, layer_plan
from kerasmp.plan.layer_plan import LayerPlan, LayerSetting, plan_of
from kerasmp.sandbox import tracing
from kerasmp.sandbox.batches import Batch
from kerasmp.sandbox.dataflow import Flow
from kerasmp.sandbox.sandbox import Sandbox


def plan_for(sandbox: Sandbox, batch: Batch | None) -> LayerPlan:
    """Returns that plan without applying it.

    Layers that `convert` has planned stay as they are.

    Raises:
        NeedsBatchError: If the model cannot be called without a batch, and there is none.
    """
    layers = layer_paths(sandbox.model)
    before = plan_of(layers)
    with layer_plan.experimenting(
        layers, copied=sandbox.has_own_step, without_gradients=True
    ) as own:
        if batch is None or sandbox.has_own_step:
            trace = tracing.trace_model(sandbox, layers, batch)
        else:
            trace = tracing.trace_on_zeros_first(sandbox, layers, batch)[0]
        found = float32_rules.output_reasons(layers, trace.flow, own.with_float32_results)
        found = {
            p: reason
            for p, reason in found.items()
            if own.is_narrow(p) and own.settings[p].reason is None
        }
        large = float32_rules.large_outputs(layers, trace.flow) & found.keys()
        plan = own.keeping({path: reason for path, reason in found.items() if path not in large})
        plan = plan.changing(
            lambda path, s: s._replace(widens_result=s.widens_result or path in large)
        )
        if _feeds_16_bits(layers, trace.flow, set(found)):
            plan = dtype_mismatches.resolve(layers, plan, trace.flow, trace.model_calls)[0]

    def change(path: str, old: LayerSetting) -> LayerSetting:
        new = plan.settings[path]
        if plan.is_narrow(path) or not before.is_narrow(path):
            return old._replace(widens_result=new.widens_result)
        # The weights stay 16-bit, because existing checkpoints have them in that dtype.
        if any(map(formats.is_16_bit, old.stored)):
            new = new._replace(policy=computing_in_float32(old.policy), stored=old.stored)
        return new._replace(narrow_tensors=())

    return before.changing(change)


def _feeds_16_bits(layers: Layers, flow: Flow, changed: set[str]) -> bool:
    """Says whether any other layer reads a result of the changed ones, and so might now fail."""
    others = (node for node in flow.nodes if node.owner not in changed)
    readers = (node for node in others if any(source.owner in changed for source in node.inputs))
    is_only_cast = (
        node.op in ("Cast", "Identity") and is_graph(layers[node.owner]) for node in readers
    )
    return not all(is_only_cast) or any(layer_tree.children(layers[path]) for path in changed)
