// The views, and the JSON under /page/view/. It comes from src/views/.

interface View {
  label: string;
  /** The parameters of its request, or null if there is nothing to ask. */
  parameters?: (state: State) => Record<string, string | number | boolean> | null;
  /** Its sections. */
  draw?: (state: State) => import("./dom.js").Child[];
}

/** The chosen view, and what is chosen inside the views. A button with `data-view` holds a part of this as JSON. */
interface ViewChoice {
  name: string;
  group?: string;
}

/** A view's entry is null if its last request failed. */
interface ViewData {}
