// Folds a node's rarely used settings away. The host's newer node renderer does this by itself; its canvas does not.

export function foldSettings(node) {
  const inputs = node.constructor.nodeData.input.optional ?? {};
  const rare = (node.widgets ?? []).filter((widget) => inputs[widget.name]?.[1]?.advanced);
  if (rare.length < 2 || LiteGraph.vueNodesMode) return;
  const defaults = rare.map((widget) => widget.value);
  const toggle = node.addWidget("button", "More settings", null, () => show(rare[0].hidden), { serialize: false });
  toggle.serialize = false;

  function show(isShown) {
    for (const widget of rare) {
      widget.hidden = !isShown;
      widget.computeSize = isShown ? undefined : () => [0, -4]; // older front ends keep a hidden widget's room
    }
    toggle.label = isShown ? "Fewer settings" : "More settings";
    node.setSize([node.size[0], node.computeSize()[1]]);
    node.setDirtyCanvas(true, true);
  }

  show(false);
  // A workflow never opens with a changed setting out of sight.
  const onConfigure = node.onConfigure;
  node.onConfigure = function () {
    onConfigure?.apply(this, arguments);
    if (rare.some((widget, index) => widget.value !== defaults[index])) show(true);
  };
}

// Some fields take 0 for "its own", and otherwise no less than `least`. They step over the values in between.
export function skipRefusedValues(node) {
  const { required, optional } = node.constructor.nodeData.input;
  for (const widget of node.widgets ?? []) {
    const { least, step = 1 } = { ...required, ...optional }[widget.name]?.[1] ?? {};
    if (!least) continue;
    const callback = widget.callback;
    let last = widget.value;
    widget.callback = function () {
      callback?.apply(this, arguments);
      if (widget.value > 0 && widget.value < least) widget.value = last === least && widget.value === least - step ? 0 : least;
      last = widget.value;
    };
  }
}
