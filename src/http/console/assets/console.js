// The console works without this. It keeps the overview live and makes selecting easier.

const REFRESH_MS = 2000;

/** @param {HTMLElement} live */
async function refresh(live) {
  // Replacing the page would take away a reader's selection.
  const isPaused = () => getSelection()?.isCollapsed === false && getSelection()?.containsNode(live, true);
  document.getElementById("paused")?.toggleAttribute("hidden", !isPaused());
  if (!document.hidden && !isPaused()) {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(5 * REFRESH_MS) }).catch(() => null);
    if (reply?.redirected) return location.reload();
    const html = reply?.ok ? await reply.text().catch(() => "") : "";
    const page = new DOMParser().parseFromString(html, "text/html");
    for (const id of ["live", "nav"]) {
      const [old, fresh] = [document.getElementById(id), page.getElementById(id)];
      if (old && fresh && !isPaused()) replace(old, fresh);
    }
    document.body.classList.toggle("stale", !html);
    document.getElementById("stale")?.toggleAttribute("hidden", Boolean(html));
  }
  setTimeout(refresh, REFRESH_MS, live);
}

/** Keeps the focus on the link that has it. @param {HTMLElement} old @param {HTMLElement} fresh */
function replace(old, fresh) {
  const focused = document.activeElement?.getAttribute("href");
  const alike = () => [...old.querySelectorAll("a")].filter((link) => link.getAttribute("href") === focused);
  const place = alike().findIndex((link) => link === document.activeElement);
  old.replaceChildren(...fresh.childNodes);
  if (place >= 0) (alike()[place] ?? alike()[0])?.focus({ preventScroll: true });
}

/** @param {HTMLFormElement} form */
function helpSelect(form) {
  const boxes = [...form.querySelectorAll("input")].filter((input) => input.name === "key");
  const [page, all] = ["#pick-page", "#pick-all"].map((id) => /** @type {HTMLInputElement?} */ (form.querySelector(id)));
  const label = form.querySelector("#picked");
  const show = () => {
    const picked = boxes.filter((box) => box.checked).length;
    if (label) label.textContent = all?.checked ? "All selected" : `${picked} selected`;
    if (page) [page.checked, page.indeterminate] = [picked === boxes.length, picked > 0 && picked < boxes.length];
    for (const button of form.querySelectorAll("button")) button.disabled = picked === 0;
  };
  form.addEventListener("change", ({ target }) => {
    const leader = [page, all].find((box) => box === target);
    if (leader) for (const box of boxes) box.checked = leader.checked;
    if (all && target !== all) all.checked = false;
    // Kept by key, so that after going back each tick is on its own effect, wherever that is listed by then.
    history.replaceState({ ticked: boxes.filter((box) => box.checked).map((box) => box.value) }, "");
    show();
  });
  addEventListener("pageshow", () => {
    for (const box of boxes) box.checked = history.state?.ticked?.includes(box.value) ?? false;
    show();
  });
  page?.removeAttribute("hidden");
  show();
}

const live = document.getElementById("live");
if (live) setTimeout(refresh, REFRESH_MS, live);
const inbox = document.getElementById("inbox");
if (inbox instanceof HTMLFormElement) helpSelect(inbox);
