"""No module of afinar leads back to itself, even by an import in a function or for types alone."""

import graphlib

import grimp


def test_there_is_no_import_cycle():
    graph = grimp.build_graph("afinar", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # its error names the cycle
    assert order.index("afinar.errors") < order.index("afinar.cli.app")
