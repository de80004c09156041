#include "client/trainctl/commands.h"
#include "client/trainctl/results.h"

namespace traind::trainctl {
namespace {

constexpr int kEventsPerPage = 1000;

std::string count_of_jobs(const v1::Token& token) {
  return fmt::format("{} job{}", token.jobs(), token.jobs() == 1 ? "" : "s");
}

// The call is not retried, as a second one would find the name taken.
void create_token(const Connection& connection, const Arguments& arguments) {
  v1::CreateTokenRequest request;
  request.set_name(arguments.name);
  request.set_role(arguments.role);
  const v1::Token token = connection.client().create_token(request);
  if (token.jobs() > 0) print_warning(fmt::format("the name {} owns {} already", token.name(), count_of_jobs(token)));
  if (arguments.json) return print_json(token);
  print_note("this is the {} token of {}, for $TRAIND_TOKEN; it is shown only now", token.role(), token.name());
  print_result(printable(token.token()) + '\n');
}

void list_tokens(Connection& connection, const Arguments& arguments) {
  const v1::ListTokensResponse list = connection.call([](const Client& client) { return client.tokens(); });
  if (arguments.json) return print_json(list);
  Table table;
  table.add({"NAME", "ROLE", "JOBS", "CREATED", "REVOKED"});
  for (const v1::Token& token : list.tokens()) {
    table.add({token.name(), token.role(), std::to_string(token.jobs()), format_time(token.create_time()),
               token.has_revoke_time() ? format_time(token.revoke_time()) : ""});
  }
  print_result(table.to_string());
}

void revoke_token(Connection& connection, const Arguments& arguments) {
  const v1::Token token = connection.call([&](const Client& client) { return client.revoke_token(arguments.name); });
  if (arguments.json) return print_json(token);
  print_result(printable(token.name()) + " revoked\n");
  if (token.jobs() > 0) {
    print_note("the name keeps its {}; `trainctl cancel --owner {}` ends the unfinished ones", count_of_jobs(token),
               token.name());
  }
}

}  // namespace

ExitStatus token(const Arguments& arguments) {
  const std::string& action = arguments.action;
  if (arguments.name.empty() != (action == "list")) {
    refuse("`trainctl token {}` takes {} NAME", action, action == "list" ? "no" : "a");
  }
  if (!arguments.role.empty() && action != "create") refuse("--role is only for `trainctl token create`");
  Connection connection(arguments.location, Purpose::kQuery);
  if (action == "create") create_token(connection, arguments);
  if (action == "list") list_tokens(connection, arguments);
  if (action == "revoke") revoke_token(connection, arguments);
  return kDone;
}

ExitStatus whoami(const Arguments& arguments) {
  Connection connection(arguments.location, Purpose::kQuery);
  const v1::Identity identity = connection.call([](const Client& client) { return client.identity(); });
  Table table;
  table.add_field("name", identity.name());
  table.add_field("role", identity.role());
  if (identity.has_max_priority()) table.add_field("highest priority", std::to_string(identity.max_priority()));
  arguments.json ? print_json(identity) : print_result(table.to_string());
  return kDone;
}

ExitStatus events(const Arguments& arguments) {
  v1::ListEventsRequest filter;
  filter.set_job(arguments.id);
  filter.set_actor(arguments.name);
  filter.set_page_size(kEventsPerPage);
  Connection connection(arguments.location, Purpose::kQuery);
  if (arguments.json) {
    JsonStream json(v1::ListEventsResponse(), print_result);
    connection.for_each_page(filter, [&](const v1::ListEventsResponse& page) {
      for (const v1::Event& event : page.events()) json.add("events", event);
    });
    json.finish();
    return kDone;
  }
  Table table;
  table.add({"TIME", "ACTOR", "ACTION", "JOB", "DETAIL"});
  connection.for_each_page(filter, [&](const v1::ListEventsResponse& page) {
    for (const v1::Event& event : page.events()) {
      table.add({format_time(event.time()), event.actor().empty() ? "(unknown)" : event.actor(), event.action(),
                 event.job(), (event.refused() ? "refused: " : "") + printable(event.detail())});
    }
    print_result(table.to_string());
  });
  return kDone;
}

}  // namespace traind::trainctl
