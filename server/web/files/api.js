// The daemon's REST routes, and the token that they need. URLs are relative, so that a proxy may add a prefix.

const KEY = "traind-token";

export const token = {
  get: () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY),
  set: (value, remember) => (remember ? localStorage : sessionStorage).setItem(KEY, value),
  forget: () => [sessionStorage, localStorage].forEach((storage) => storage.removeItem(KEY)),
};

// `status` is the HTTP status, or 0 if there was no answer.
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Returns a successful Response. `body` is a FormData, or else is sent as JSON. `query` is a list of names and values,
// or an object, whose false and empty values are left out.
// A refused token is also announced to the window, as a "refused" event.
export async function request(path, { method = "GET", query = {}, body, signal } = {}) {
  const search = new URLSearchParams(Array.isArray(query) ? query : Object.entries(query).filter(([, value]) => value));
  const isJson = body && !(body instanceof FormData);
  const headers = { Authorization: `Bearer ${token.get()}`, ...(isJson && { "Content-Type": "application/json" }) };
  const options = { method, headers, body: isJson ? JSON.stringify(body) : body, signal, cache: "no-store" };
  const response = await fetch(`v1/${path}?${search}`, options).catch(() => {
    signal?.throwIfAborted();
    throw new ApiError(0, "The daemon does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("refused"));
  const reply = await response.json().catch(() => null);
  throw new ApiError(response.status, reply?.error?.message ?? `The answer was HTTP ${response.status}.`);
}

export const call = async (path, options) => (await request(path, options)).json();

export const jobPath = (id) => `jobs/${encodeURIComponent(id)}`;

// Returns a function that gives a job's history, thinned for a chart. It asks again only once the job has moved.
export function historyReader(signal) {
  let seen, history;
  return async (job) => {
    const position = [job.attempt, job.step, job.validation?.step].join();
    if (position !== seen) history = await call(`${jobPath(job.id)}/history`, { query: { max_points: 1000 }, signal });
    seen = position;
    return history;
  };
}

// Runs `refresh` every second while the tab shows, until `signal` aborts. Returns a function that runs it at once.
// A slow refresh, as of jobs with thousands of classes, is repeated less often.
export function poll(signal, refresh) {
  const trouble = document.getElementById("trouble");
  let wake, isDue;
  const hurry = () => {
    isDue = true;
    wake?.();
  };
  document.addEventListener("visibilitychange", hurry, { signal });
  (async () => {
    while (!signal.aborted) {
      isDue = false;
      const start = performance.now();
      try {
        if (!document.hidden) await refresh();
        trouble.hidden = true;
      } catch (error) {
        if (signal.aborted) return;
        trouble.textContent = `${error.message} What you see may be out of date; trying again.`;
        trouble.hidden = false;
      }
      const pause = Math.min(Math.max(5 * (performance.now() - start), 1000), 5000);
      if (!isDue) await new Promise((resolve) => setTimeout((wake = resolve), pause));
    }
  })();
  return hurry;
}
