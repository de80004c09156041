// Who is signed in, and what the page offers them. The daemon checks every call by itself.

import { call, token } from "./api.js";

let known, identity;

// Asks the daemon once for each token, and names its holder in the page's header.
export async function identify(signal) {
  const wanted = token.get();
  if (known !== wanted) identity = await call("whoami", { signal });
  known = wanted;
  document.getElementById("account").textContent =
    identity.name === identity.role ? identity.name : `${identity.name} · ${identity.role}`;
}

// These hold once identify() has returned.
export const mayStartWorkers = () => identity.role !== "viewer";

export const mayChange = (job) => identity.role === "admin" || (mayStartWorkers() && job.owner === identity.name);
