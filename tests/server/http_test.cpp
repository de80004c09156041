#include <atomic>
#include <future>

#include "server/http/http_server.h"
#include "server/http/multipart.h"
#include "server/http/url.h"
#include "server/metrics/metrics.h"
#include "server/rest/site.h"
#include "tests/server/http_client.h"
#include "tests/server/support.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

class HttpTest : public testing::Test {
 protected:
  HttpClient connect() {
    if (!server) server.emplace(Address{"127.0.0.1", 0}, options);
    return HttpClient(server->address().port);
  }

  std::atomic<bool> ready = true;
  Site site{.metrics = [] { return "up 1\n"; }, .is_ready = [this] { return ready.load(); }};
  HttpServer::Options options{.handler = [this](HttpExchange& exchange) { site.serve(exchange); }};
  std::optional<HttpServer> server;
};

TEST_F(HttpTest, ServesItsRoutes) {
  EXPECT_THAT(connect().get("/metrics?x=1"), AllOf(StartsWith("HTTP/1.0 200"), EndsWith("\r\n\r\nup 1\n")));
  EXPECT_THAT(connect().get("/readyz"), StartsWith("HTTP/1.0 200"));
  ready = false;
  EXPECT_THAT(connect().get("/readyz"), StartsWith("HTTP/1.0 503"));
  EXPECT_THAT(connect().get("/healthz"), StartsWith("HTTP/1.0 200"));
  EXPECT_THAT(connect().get("/other"), HasSubstr(R"({"error": {"code": 404, "status": "NOT_FOUND", "message": ")"));
  EXPECT_THAT(connect().exchange("POST /metrics HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}"), StartsWith("HTTP/1.1 405"));
  EXPECT_THAT(connect().exchange("hello\r\n\r\n"), StartsWith("HTTP/1.1 400"));
}

TEST_F(HttpTest, KeepsAConnectionAlive) {
  EXPECT_THAT(connect().exchange("HEAD /metrics HTTP/1.1\r\n\r\nGET /healthz HTTP/1.1\r\nConnection: close\r\n\r\n"),
              AllOf(HasSubstr("Content-Length: 5\r\n\r\nHTTP/1.1 200"), EndsWith("ok\n")));
}

TEST_F(HttpTest, RefusesLargeHeaders) {
  const auto request_of = [](size_t bytes) {
    std::string request = "GET /healthz HTTP/1.0\r\n";
    while (request.size() + 200 < bytes) request += "X: " + std::string(90, 'x') + "\r\n";
    return request + "Y: " + std::string(bytes - request.size() - 7, 'y') + "\r\n\r\n";
  };
  EXPECT_THAT(connect().exchange(request_of(16384)), StartsWith("HTTP/1.0 200"));
  EXPECT_THAT(connect().exchange(request_of(16385)), StartsWith("HTTP/1.1 431"));
  EXPECT_THAT(connect().exchange(request_of(100'000)), StartsWith("HTTP/1.1 431"));
}

TEST_F(HttpTest, DropsAClientThatStalls) {
  options.timeouts.headers = 50ms;
  EXPECT_EQ(connect().exchange("GET /healthz HTTP/1.1\r\n"), "");
}

TEST_F(HttpTest, RefusesConnectionsPastTheLimit) {
  options.max_connections = 1;
  HttpClient first = connect();
  EXPECT_THAT(connect().get("/healthz"), HasSubstr("too many connections"));
  EXPECT_THAT(first.get("/healthz"), StartsWith("HTTP/1.0 200"));
}

TEST_F(HttpTest, APortInUseIsAnError) {
  connect();
  EXPECT_THAT(error_of([&] { HttpServer(server->address(), options); }), HasSubstr("Address already in use"));
}

TEST_F(HttpTest, DropsAClientThatStallsInABody) {
  options.timeouts.stall = 50ms;
  options.handler = [](HttpExchange& exchange) {
    exchange.respond({"text/plain", error_of([&] {
                        while (!exchange.read_body().empty()) continue;
                      })});
  };
  EXPECT_THAT(connect().exchange("POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n{}"), EndsWith("stops short of its end"));
}

TEST_F(HttpTest, AStreamThatIsLeftOpenHasNoLastChunk) {
  options.handler = [](HttpExchange& exchange) {
    exchange.start_stream({"text/plain"});
    exchange.write("abc");
    if (exchange.target() == "/whole") exchange.end_stream();
  };
  EXPECT_THAT(connect().exchange("GET /whole HTTP/1.1\r\nConnection: close\r\n\r\n"), EndsWith("abc\r\n0\r\n\r\n"));
  EXPECT_THAT(connect().exchange("GET /cut HTTP/1.1\r\n\r\n"), EndsWith("3\r\nabc\r\n"));
}

TEST_F(HttpTest, DropsAClientThatTakesNothing) {
  options.timeouts.stall = 50ms;
  std::promise<std::string> outcome;
  options.handler = [&](HttpExchange& exchange) {
    exchange.start_stream({"text/plain"});
    outcome.set_value(error_of([&] {
      for (const std::string piece(1 << 20, 'x');;) exchange.write(piece);
    }));
  };
  HttpClient client = connect();
  client.send("GET / HTTP/1.1\r\n\r\n");
  EXPECT_THAT(outcome.get_future().get(), HasSubstr("the caller has left"));
  server.reset();
}

TEST_F(HttpTest, AHandlerSeesItsClientLeaveAndTheServerEnd) {
  std::atomic<int> waiting = 0;
  options.handler = [&](HttpExchange& exchange) {
    for (++waiting; !exchange.has_client_left();) std::this_thread::sleep_for(1ms);
    --waiting;
  };
  const auto wait_for = [&](int count) {
    while (waiting != count) std::this_thread::sleep_for(1ms);
  };
  HttpClient staying = connect();
  std::optional<HttpClient> leaving = connect();
  staying.send("GET / HTTP/1.1\r\n\r\n");
  leaving->send("GET / HTTP/1.1\r\n\r\n");
  wait_for(2);
  leaving.reset();
  wait_for(1);
  server.reset();
  EXPECT_EQ(waiting, 0);
}

TEST(Url, ReadsAQueryAsBrowsersAndCurlWriteIt) {
  EXPECT_EQ(query_of("/a?labels[a+b]=c%26d%0A&&flag&x=1=2&y=100%&z=%c3%A9\xc3\xa9&"),
            (Query{{"labels[a b]", "c&d\n"}, {"flag", ""}, {"x", "1=2"}, {"y", "100%"}, {"z", "éé"}}));
  EXPECT_EQ(query_of("/a?"), Query());
  EXPECT_EQ(percent_decoded("a+b%2F"), "a+b/");
  EXPECT_EQ(query_of("/?a=2&%61=1"), Query({{"a", "2"}, {"a", "1"}}));
  EXPECT_THAT(error_of([] { query_of("/?a=%ff"); }), HasSubstr("UTF-8"));
  EXPECT_THAT(error_of([] { query_of("/?a=b%00c"); }), HasSubstr("zero byte"));
  EXPECT_THAT(error_of([] { percent_decoded("id%00x"); }), HasSubstr("zero byte"));
}

// The form's files, as "NAME=CONTENT;", when it arrives in pieces of this size.
std::string files_in(std::string_view form, size_t piece_size) {
  MultipartReader reader(R"(multipart/form-data; boundary="cut")", [&] {
    const std::string_view piece = form.substr(0, piece_size);
    form.remove_prefix(piece.size());
    return piece;
  });
  std::string files;
  while (const auto part = reader.next_part()) {
    files += part->filename.value_or("") + "=";
    for (std::string bytes; !(bytes = reader.read()).empty();) files += bytes;
    files += ';';
  }
  return files;
}

TEST(Multipart, GivesTheSameFilesWhereverItsInputIsSplit) {
  const std::string form =
      "--cut\r\nContent-Disposition: form-data; name=file; filename=\"a; b\"\r\nContent-Type: "
      "x/y\r\n\r\n--cut\r\n--cu\r\n"
      "--cut\r\ncontent-disposition: form-data; filename=\"empty\"\r\n\r\n\r\n--cut--";
  for (size_t size = 1; size <= form.size(); ++size) {
    EXPECT_EQ(files_in(form, size), "a; b=--cut\r\n--cu;empty=;") << size;
    EXPECT_THAT(error_of([&] { files_in(form.substr(0, size - 1), 7); }), HasSubstr("ends before its last boundary"));
  }
}

TEST(Multipart, ReadsFileNamesAsClientsWriteThem) {
  const auto name_in = [](const std::string& written) {
    return files_in("--cut\r\nContent-Disposition: form-data; name=\"f\"; filename=" + written + "\r\n\r\n\r\n--cut--",
                    9);
  };
  EXPECT_EQ(name_in(R"("photos\é 1.jpg")"), R"(photos\é 1.jpg=;)");
  EXPECT_EQ(name_in(R"("a \"b\" \\.jpg")"), R"(a "b" \.jpg=;)");
  EXPECT_EQ(name_in(R"("a%22.jpg")"), "a%22.jpg=;");
  EXPECT_EQ(name_in("a.jpg; filename*=utf-8''a.jpg"), "a.jpg=;");
}

v1::Job running_job() {
  return parse<v1::Job>(
      "id: 'j' device: 'cpu' state: JOB_STATE_RUNNING step: 3 validation { top1: 0.5 } memory { cached_bytes: 4096 }");
}

TEST(Metrics, AJobsSeriesGoAwayShortlyAfterItsEnd) {
  const std::string series = "traind_memory_cached_bytes{device=\"cpu\",job_id=\"j\"} 4096";
  Metrics metrics;
  v1::Job job = running_job();
  metrics.observe_job(job, {});
  EXPECT_THAT(metrics.render({}, {}, Metrics::Clock::now() + 1h), HasSubstr(series));

  job.set_state(v1::JOB_STATE_SUCCEEDED);
  const auto end = Metrics::Clock::now();
  metrics.observe_job(job, {});
  EXPECT_THAT(metrics.render({}, {}, end + Metrics::kLinger), HasSubstr(series));
  EXPECT_THAT(metrics.render({}, {}, Metrics::Clock::now() + Metrics::kLinger + 1s), Not(HasSubstr("job_id")));
}

TEST(Metrics, AreCleanUnderPromtool) {
  const auto succeeds = [](const std::string& command) {
    return std::system(command.c_str()) == 0;  // NOLINT(bugprone-command-processor): the text is the test's own.
  };
  if (!succeeds("command -v promtool >/dev/null")) GTEST_SKIP() << "promtool is not installed";
  Metrics metrics;
  metrics.observe_job(running_job(), {});
  metrics.observe_call("GetJob", "OK", 2ms);
  const ScratchFolder scratch;
  write_file(scratch.path / "metrics", metrics.render({parse<v1::Device>("name: 'cpu'")}, {}));
  EXPECT_TRUE(succeeds(fmt::format("promtool check metrics < '{}/metrics'", scratch.path.string())));
}

}  // namespace
}  // namespace traind
