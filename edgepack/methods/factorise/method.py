"""The low-rank and the filter-basis methods share their plans, and a result of the user's own class."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import nn

from edgepack.graph.forms import TUCKER, form_of_module, stages
from edgepack.methods.core.editing import norm_statistics, written_back
from edgepack.methods.core.plan import LayerPlan
from edgepack.methods.factorise.move import Factorisation
from edgepack.methods.factorise.views import Setting, planned_views
from edgepack.methods.search.driver import SearchMethod
from edgepack.methods.search.moves import Settings, applied, choices_of
from edgepack.methods.search.variants import TUCKER_PARTS


class Factorising(SearchMethod):
    def given(self, settings: Sequence[Setting]) -> Settings:
        return {Factorisation(self.context.model.graph, [setting]): setting for setting in settings}

    def planned(self, rows: Sequence[LayerPlan]) -> Settings:
        return self.given(planned_views(rows, self.layers))

    def module(self, settings: Settings, refits: bool = True) -> nn.Module:
        """Exchange these layers in a copy. Of the others, only batch norms' statistics change."""
        model, choices = self.context.model, choices_of(settings)
        others = {key for n in model.graph.nodes if n.layer not in choices for key in n.tensors.values()}
        inputs = self.inputs[0] if refits else None
        graph = applied(self.context, settings, inputs, others - norm_statistics(model).keys())
        parameters = cache(lambda key: nn.Parameter(graph.tensors[key].clone()))  # A shared basis stays one.
        nodes, layers = {node.layer: node for node in graph.nodes if node.tensors}, {}
        for name, option in choices.items():
            dense: Any = model.module.get_submodule(name)
            names = [f"{name}.{part}" for part in TUCKER_PARTS] if option.form == TUCKER else [name]
            forms = stages(form_of_module(dense), option.form, option.rank or 0, option.splits)
            parts = [
                form.module({role: parameters(key) for role, key in nodes[each].tensors.items()})
                for form, each in zip(forms, names, strict=True)
            ]
            new = nn.Sequential(OrderedDict(zip(TUCKER_PARTS, parts, strict=True))) if parts[1:] else parts[0]
            layers[name] = new.requires_grad_(dense.weight.requires_grad)
        return written_back(model, graph, layers)
