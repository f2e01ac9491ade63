// The only way that the page makes elements. A string always becomes text, never markup.

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export const byId = (id) => document.getElementById(id);

export function quietButton(label, onclick, properties = {}) {
  return element("button", { className: "quiet", onclick, ...properties }, [label]);
}

// Browsers offer the clipboard only on HTTPS and loopback. Elsewhere `shown` is selected instead.
export function copyButton(getText, shown) {
  const button = quietButton("Copy", async () => {
    try {
      await navigator.clipboard.writeText(getText());
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(shown);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}
