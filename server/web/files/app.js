// Signs in, and shows the view that the URL's fragment names.

import { identify } from "./account.js";
import { token } from "./api.js";
import { showComparison } from "./compare.js";
import { showJob } from "./job.js";
import { showOverview } from "./overview.js";

const element = (id) => document.getElementById(id);

let view = new AbortController();

// A view fills `root` and keeps it current until `signal` aborts.
function route() {
  view.abort();
  view = new AbortController();
  const root = document.createElement("main");
  document.querySelector("main").replaceWith(root);
  document.title = "traind";
  element("trouble").hidden = true;
  element("sign-in").hidden = Boolean(token.get());
  element("sign-out").hidden = !token.get();
  element("account").textContent = "";
  if (!token.get()) return element("token").focus();
  identify(view.signal).catch(() => {}); // The view tells of any trouble.

  // "#/compare/ID,ID" names jobs, and "#/compare?labels.KEY=VALUE" chooses them.
  const [, kind, ids, filter] = location.hash.match(/^#\/(\w+)(?:\/([^/?]*))?(?:\?(.*))?/) ?? [];
  const query = new URLSearchParams(ids ? ids.split(",").map((id) => ["ids", id]) : filter);
  if (kind === "jobs" && ids) showJob(root, view.signal, ids);
  else if (kind === "compare") showComparison(root, view.signal, query);
  else showOverview(root, view.signal);
}

function signOut(reason) {
  token.forget();
  element("refusal").textContent = reason;
  element("refusal").hidden = !reason;
  route();
}

element("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const value = element("token").value.trim();
  element("token").value = "";
  if (!/^[ -~]+$/.test(value)) return signOut("That is not a token: it is blank, or has characters beyond ASCII.");
  token.set(value, element("remember").checked);
  route();
};
element("sign-out").onclick = () => signOut("");
addEventListener("refused", () => signOut("The daemon refused that token."));
addEventListener("hashchange", route);
route();
