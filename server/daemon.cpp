#include "server/daemon.h"

#include "base/cache_usage.h"
#include "server/log.h"

namespace traind {
namespace {

bool is_loopback(const Address& address) {
  return address.host == "localhost" || address.host == "[::1]" || address.host.starts_with("127.");
}

Scheduler::Options with_on_end(Scheduler::Options options, std::function<void(const v1::Job&)> on_end) {
  options.on_end = std::move(on_end);
  return options;
}

Planner::Options planner_options(const Daemon::Options& options) {
  Planner::Options planning{options.scheduler.host_bytes, options.scheduler.data_roots, options.base_folder,
                            options.plan_timeout};
  for (const auto& [name, url] : options.webhooks.urls) planning.webhooks.push_back(name);
  return planning;
}

}  // namespace

Daemon::Daemon(StateFolder& folder, const Options& options)
    : store_(folder.database(), [&folder] { return folder.release_reserve(); }),
      checkpoints_(folder, store_),
      launcher_(options.slurm ? make_slurm_launcher(options.worker_program, options.hang_timeout, *options.slurm,
                                                    folder.root() / "slurm")
                              : make_local_launcher(options.worker_program, options.hang_timeout)),
      components_{folder, store_, checkpoints_, *launcher_, metrics_},
      scheduler_(components_, with_on_end(options.scheduler, [this](const v1::Job& job) { webhooks_.note_end(job); })),
      webhooks_(store_, metrics_, options.webhooks, std::bind_front(&Scheduler::warn, &scheduler_)),
      planner_(*launcher_, scheduler_, planner_options(options)),
      service_(components_, scheduler_, planner_,
               {.token = options.token,
                .member_max_priority = options.member_max_priority,
                .max_queued_jobs = options.scheduler.max_queued_jobs,
                .keepalive = options.keepalive}),
      gate_(service_.tokens(), store_, metrics_),
      rest_(service_, gate_),
      site_{.metrics =
                [this, cache = folder.data_cache()] {
                  return metrics_.render(scheduler_.devices(), store_.count_by_state()) +
                         Metrics::render_cache(cache.limit_bytes, counted_cache_bytes(cache), cache_counts());
                },
            .is_ready = [this] { return service_.accepts_jobs(); }},
      grpc_(options.grpc, options.tls, service_, gate_),
      http_(options.http,
            {.handler =
                 [this](HttpExchange& exchange) { is_rest(exchange) ? rest_.serve(exchange) : site_.serve(exchange); },
             .tls = options.tls}) {
  folder.announce(grpc_address(), http_address(), options.is_private, options.tls ? options.tls->certificate : "");
  log_info("traind {} serves gRPC on {} and HTTP on {}{}, with its state in {}", TRAIND_VERSION, grpc_address().text(),
           http_address().text(), options.tls ? ", both over TLS" : "", folder.root().string());
  if (!options.tls && !(is_loopback(options.grpc) && is_loopback(options.http))) {
    log_warning("calls from other machines carry the token in the clear; give --tls-cert and --tls-key");
  }
  webhooks_.start();
  if (!options.is_private) webhooks_.review_unknown();
  if (options.trains) scheduler_.start();
}

Daemon::~Daemon() {
  log_info("shutting down");
  grpc_.report_not_serving();
  service_.stop();
}

}  // namespace traind
