# Control flow and random numbers. Rules reach IF and WHILE through `branch` and `loop`.
ops:
  IF:
    traits: [branches]
    operands: {condition: bool, arguments: any...}
    options: {then_graph: null, else_graph: null}
    table: IfOptions
    fields: {then_graph: then_subgraph_index, else_graph: else_subgraph_index}
    shapes: _joined_shapes(results(then_graph), results(else_graph))
    dtype: "[dtype(x) for x in results(then_graph)]"
  WHILE:
    traits: [loops]
    operands: {state: any...}
    options: {condition_graph: null, body_graph: null}
    table: WhileOptions
    fields: {condition_graph: cond_subgraph_index, body_graph: body_subgraph_index}
    shapes: _joined_shapes(state, results(body_graph))
    dtype: "[dtype(x) for x in state]"
  RANDOM_UNIFORM: {traits: [draws, random]}
  RANDOM_STANDARD_NORMAL: {traits: [draws, random]}

traits:
  branches:
    about: Runs only one of its graphs.
  loops:
    about: Runs its last graph again and again on that graph's own results.
  draws:
    about: Fills a shape with float32 random numbers. With both seeds 0, every run draws others.
    operands: {target: i32}
    options: {seed: 0, seed2: 0}
    table: RandomOptions
    dtype: "'f32'"
    shape: values(target)

macros:
  _joined_shapes(these, those): |
    [[a if surely(a == b) else unknown() for a, b in zip(shape(x), shape(y))] for x, y in zip(these, those)]
