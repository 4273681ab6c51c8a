"""Graph to graph, in the order: autodiff, simplify, placement, layout, fusion."""
