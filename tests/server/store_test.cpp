#include "server/store/store.h"

#include <SQLiteCpp/Database.h>
#include <fcntl.h>

#include "proto/scores.h"
#include "proto/stored_spec.h"
#include "server/store/checkpoints.h"
#include "server/store/events.h"
#include "server/store/job_log.h"
#include "tests/server/stand_in_checkpoint.h"
#include "tests/server/support.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class StoreTest : public testing::Test {
 protected:
  StoreTest() {
    store.insert({.job = job});
    folder.create_job(job.id());
  }

  void take_steps(int first, int last) {
    v1::History taken;
    for (int step = first; step <= last; ++step) {
      *taken.add_steps() = parse<v1::StepRecord>(fmt::format("step: {0} loss: {0}.5", step));
    }
    store.buffer_steps(job.id(), taken.steps());
    job.set_step(last);
  }

  void validate(int step) {
    job.mutable_validation()->set_step(step);
    store.save(job);
  }

  void publish(int step, const std::string& validation = "") {
    auto staged = parse<internal::StagedCheckpoint>(fmt::format("step: {} {}", step, validation));
    if (staged.has_validation()) {
      staged.mutable_validation()->set_step(step);
      upgrade_stored_validation(*staged.mutable_validation());
    }
    staged.set_folder(folder.staging() / "staged");
    write_stand_in_checkpoint(staged.folder(), step, fmt::format("weights {}", step));
    checkpoints.publish(job.id(), staged);
    checkpoints.prune(job.id(), job.spec());
  }

  std::vector<int> kept() {
    const std::vector<v1::Checkpoint> listed = checkpoints.list(job.id());
    for (const v1::Checkpoint& checkpoint : listed) EXPECT_TRUE(fs::exists(checkpoint.path()));
    EXPECT_EQ(std::distance(fs::directory_iterator(folder.checkpoints(job.id())), {}), std::ssize(listed));
    return steps_of(listed);
  }

  std::string weights(const std::string& choice) { return checkpoints.open_weights(job, choice, warn).read_all(); }

  std::vector<std::string> warnings;
  Checkpoints::Warn warn = [this](const std::string& warning) { warnings.push_back(warning); };
  ScratchFolder scratch;
  StateFolder folder{scratch.path};
  Store store{folder.database()};
  Checkpoints checkpoints{folder, store};
  v1::Job job = parse<v1::Job>(
      "id: 'j' state: JOB_STATE_RUNNING spec { validation { metric: 'top1' } "
      "checkpoint { keep_last: 2 keep_best: 1 } }");
};

TEST_F(StoreTest, HistoryPagesJoinCommittedAndBufferedSteps) {
  take_steps(1, 3);
  validate(3);
  take_steps(4, 5);
  const v1::History first = store.history("j", 0, 2);
  EXPECT_THAT(steps_of(first.steps()), ElementsAre(1, 2));
  EXPECT_THAT(first.validations(), IsEmpty());
  EXPECT_EQ(first.next_page_token(), "2");
  const v1::History second = store.history("j", 2, 3);
  EXPECT_THAT(steps_of(second.steps()), ElementsAre(3, 4, 5));
  EXPECT_THAT(steps_of(second.validations()), ElementsAre(3));
  EXPECT_EQ(second.next_page_token(), "");
  EXPECT_THAT(steps_of(Store(folder.database()).history("j", 0, 9).steps()), ElementsAre(1, 2, 3));
}

TEST_F(StoreTest, ASampleOfTheHistorySpansItEvenly) {
  EXPECT_THAT(store.sampled_history("j", 3).steps(), IsEmpty());
  take_steps(101, 150);
  for (const int step : {110, 120, 130, 140}) validate(step);
  take_steps(151, 201);
  const v1::History sample = store.sampled_history("j", 5);
  EXPECT_THAT(steps_of(sample.steps()), ElementsAre(101, 126, 151, 176, 201));
  EXPECT_EQ(sample.steps(1).loss(), 126.5);
  EXPECT_THAT(steps_of(store.sampled_history("j", 2).validations()), ElementsAre(110, 140));
  EXPECT_THAT(steps_of(store.sampled_history("j", 1).steps()), ElementsAre(201));
  EXPECT_EQ(store.sampled_history("j", 1000).steps_size(), 101);
}

TEST_F(StoreTest, ADeletedJobIsHiddenAtOnceAndPurgedInParts) {
  take_steps(1, 25'000);
  store.save(job);
  store.mark_deleted("j");
  EXPECT_FALSE(store.find("j"));
  EXPECT_THAT(store.count_by_state(), IsEmpty());
  store.purge("j");
  EXPECT_THAT(store.all_ids(), IsEmpty());
  EXPECT_THAT(store.history("j", 0, 9).steps(), IsEmpty());
}

TEST_F(StoreTest, EachUseVerifiesWhatItNeedsAndFallsBack) {
  job.mutable_spec()->mutable_checkpoint()->set_keep_last(9);
  for (int step = 1; step <= 5; ++step) publish(step);
  const auto file = [&](int step, const char* name) {
    return folder.checkpoints("j") / fmt::format("step-{:08}", step) / name;
  };
  write_file(file(5, kWeightsFile), "weights X");
  fs::remove(file(4, kOptimizerFile));
  std::ofstream(file(3, kManifestFile), std::ios::app) << ' ';
  fs::resize_file(file(1, kWeightsFile), 3);

  EXPECT_EQ(weights("latest"), "weights 4");
  EXPECT_EQ(checkpoints.latest(job, warn)->step(), 2);
  EXPECT_THAT(error_of([&] { weights("1"); }), HasSubstr("model.safetensors has 3 bytes, not 9"));
  EXPECT_THAT(warnings,
              ElementsAre(HasSubstr("model.safetensors does not match"), HasSubstr("optimizer.safetensors is missing"),
                          HasSubstr("manifest.json does not match")));
  checkpoints.prune("j", job.spec());
  EXPECT_THAT(steps_of(checkpoints.list("j")), ElementsAre(1, 2));
  EXPECT_TRUE(fs::exists(folder.checkpoints("j") / "damaged-step-00000004" / kWeightsFile));
}

TEST_F(StoreTest, WithNoSoundCheckpointNothingIsForgotten) {
  publish(1);
  publish(2);
  for (const v1::Checkpoint& one : checkpoints.list("j")) write_file(fs::path(one.path()) / kWeightsFile, "half");
  EXPECT_THAT(error_of([&] { checkpoints.latest(job, warn); }), HasSubstr("step 2 of job j is damaged"));
  EXPECT_THAT(error_of([&] { weights(""); }), HasSubstr("step 2 of job j is damaged"));
  EXPECT_THAT(kept(), ElementsAre(1, 2));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(StoreTest, AFolderThatIsAwayForAWhileCostsNothing) {
  publish(1, "validation { top1: 0.5 }");
  publish(2, "validation { top1: 0.9 }");
  const fs::path away = scratch.path / "away";
  for (fs::path moved = checkpoints.list("j").back().path(); moved != folder.root(); moved = moved.parent_path()) {
    fs::rename(moved, away);
    EXPECT_THROW(weights(""), OutOfReach);
    EXPECT_THROW(checkpoints.latest(job, warn), OutOfReach);
    checkpoints.prune("j", job.spec());
    fs::rename(away, moved);
    EXPECT_THAT(kept(), ElementsAre(1, 2));
    EXPECT_EQ(weights(""), "weights 2");
  }
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(StoreTest, ACheckpointThatIsHalfCopiedIsNotThereInFull) {
  EXPECT_TRUE(checkpoints.has_latest_in_full("j"));
  const fs::path place = folder.checkpoints("j") / "step-00000001";
  write_stand_in_checkpoint(place, 1, "weights");
  checkpoints.publish("j", as_staged(place, read_manifest(place)));
  EXPECT_TRUE(checkpoints.has_latest_in_full("j"));
  fs::resize_file(place / kWeightsFile, 6);
  EXPECT_FALSE(checkpoints.has_latest_in_full("j"));
}

TEST_F(StoreTest, AJobThatIsQueuedAgainGoesBackToItsCheckpoint) {
  take_steps(1, 2);
  validate(2);
  publish(2);
  take_steps(3, 4);
  validate(4);
  take_steps(5, 6);
  job.set_state(v1::JOB_STATE_QUEUED);
  store.end_attempt(job, {Ending::kCrashed});

  const v1::Job stored = store.find("j")->job;
  EXPECT_EQ(stored.step(), 2);
  EXPECT_EQ(stored.loss(), 2.5);
  EXPECT_EQ(stored.validation().step(), 2);
  EXPECT_THAT(steps_of(store.history("j", 0, 9).steps()), ElementsAre(1, 2));
  take_steps(3, 6);
  EXPECT_THAT(steps_of(store.history("j", 0, 9).validations()), ElementsAre(2));
}

TEST_F(StoreTest, AFailedWriteChangesNothing) {
  store.insert({.job = parse<v1::Job>("id: 'first'")}, "request");
  EXPECT_THROW(store.insert({.job = parse<v1::Job>("id: 'second'")}, "request"), Error);
  EXPECT_FALSE(store.find("second"));
  EXPECT_EQ(store.find_request("", "request"), "first");
  EXPECT_FALSE(store.find_request("another owner", "request"));
  EXPECT_FALSE(store.find_request("", ""));
}

TEST(Schema, ANewerDatabaseIsRefusedUntouched) {
  const ScratchFolder scratch;
  const fs::path path = scratch.path / "traind.db";
  SQLite::Database(path.string(), SQLite::OPEN_READWRITE | SQLite::OPEN_CREATE).exec("PRAGMA user_version = 99");
  const std::string before = File::open(path, O_RDONLY).read_all();
  EXPECT_THAT(error_of([&] { Store{path}; }), HasSubstr("has schema version 99"));
  EXPECT_EQ(File::open(path, O_RDONLY).read_all(), before);
}

// Makes today's database one of schema 5, and then runs `sql` on it.
void go_back(const fs::path& path, const std::string& sql) {
  SQLite::Database database(path.string(), SQLite::OPEN_READWRITE);
  const std::string drops = database
                                .execAndGet(
                                    "SELECT group_concat('DROP TABLE ' || name, ';') FROM sqlite_schema WHERE type = "
                                    "'table' AND name NOT IN ('jobs', "
                                    "'labels', 'data_roots', 'attempts', 'steps', 'validations', 'checkpoints', "
                                    "'sources', 'class_scores', 'sqlite_sequence')")
                                .getString();
  database.exec(drops + "; DROP INDEX jobs_by_owner; ALTER TABLE jobs DROP COLUMN owner; PRAGMA user_version = 5; " +
                sql);
}

TEST_F(StoreTest, AnActorPushesOutOnlyTheirOwnEventsOfOneKind) {
  const auto add = [&](const std::string& text) {
    const EventRecord record{parse<v1::Event>(text)};
    store_events(store, {&record, 1}, /*kept=*/2);
  };
  add("actor: 'bo' action: 'PauseJob' detail: 'another actor'");
  add("actor: 'ada' action: 'DeleteJob' detail: 'another action'");
  add("actor: 'ada' action: 'PauseJob' detail: 'a refusal' refused: true");
  for (int i = 1; i <= 5; ++i) add(fmt::format("actor: 'ada' action: 'PauseJob' detail: '{}'", i));
  const v1::ListEventsResponse page = stored_events(store, {}, "", 100, 100);
  std::vector<std::string> details;
  for (const v1::Event& event : page.events()) details.push_back(event.detail());
  EXPECT_THAT(details, ElementsAre("5", "4", "a refusal", "another action", "another actor"));
}

// Schema 3 stored no 0, whether it was a true one or stood for a score that does not apply.
TEST(Schema, StoredScoresStayOnlyWhereTheyApply) {
  struct Case {
    std::string spec;
    std::string stored;
    std::string migrated;
  };
  const std::vector<Case> cases{
      {"model { num_classes: 6 } validation { metric: 'top1' }", "", "top1: 0 top5: 0"},
      {"model { num_classes: 5 } validation { metric: 'top5' }", "top1: 0.5 top5: 1", "top1: 0.5"},
      {"loss { name: 'mse' } validation { metric: 'loss' }", "loss: 2", "loss: 2"},
      {"validation { metric: 'dice' }", "", "dice: 0"},
      {"model { name: 'unet3d' } validation { metric: 'loss' }", "", "dice: 0"},
      {"model { onnx: 'net.onnx' } validation { metric: 'loss' }", "dice: 0.5", "dice: 0.5"},
  };
  for (const auto& [spec, stored, migrated] : cases) {
    const ScratchFolder scratch;
    const fs::path path = scratch.path / "traind.db";
    const std::string validation = fmt::format("validation {{ step: 1 {} }}", stored);
    {
      Store store(path);
      store.insert({.job = parse<v1::Job>(fmt::format("id: 'j' spec {{ {} }} {}", spec, validation))});
      store.add_checkpoint("j", parse<v1::Checkpoint>("step: 1 " + validation), "");
    }
    go_back(path, "DROP TABLE class_scores; ALTER TABLE checkpoints DROP COLUMN merit; PRAGMA user_version = 3");

    const Store store(path);
    const v1::Job job = store.find("j")->job;
    for (const v1::Validation& found : {job.validation(), job.best_validation(), store.checkpoints("j")[0].validation(),
                                        v1::Validation(store.history("j", 0, 9).validations(0))}) {
      auto expected = parse<v1::Validation>("step: 1 " + migrated);
      upgrade_stored_validation(expected);
      EXPECT_EQ(to_json(found), to_json(expected)) << spec;
    }
  }
}

TEST(Schema, AStoredJobGetsItsTaskWhereItShows) {
  const std::string graph = "model { onnx: 'net.onnx' } loss { name: 'cross_entropy' } ";
  const std::vector<std::tuple<std::string, std::string, std::string>> cases{
      {"spec { model { name: 'resnet18' } data { format: 'npy' } }", "classify", ".npy"},
      {"spec { model { name: 'resnet18' } data { format: 'npy' } loss { name: 'mse' } }", "regress", ".npy"},
      {"spec { model { name: 'unet3d' } data { format: 'volumes' } }", "segment", ".nii"},
      {"spec { " + graph + "data { format: 'image_folder' } }", "classify", ".jpg"},
      {"spec { " + graph + "data { format: 'npy' } validation { metric: 'top1' } }", "classify", ".npy"},
      {"spec { " + graph + "data { format: 'npy' } } validation { dice: 0 }", "segment", ".npy"},
      {"spec { " + graph + "data { format: 'npy' } }", "", ".npy"},
  };
  const ScratchFolder scratch;
  const fs::path path = scratch.path / "traind.db";
  {
    Store store(path);
    for (const auto& [text, task, extension] : cases) {
      auto job = parse<v1::Job>(text);
      job.set_id(text);
      store.insert({.job = job});
    }
  }
  go_back(path, "DROP TABLE class_scores; PRAGMA user_version = 4");

  const Store store(path);
  for (const auto& [text, task, extension] : cases) {
    const v1::Job job = store.find(text)->job;
    EXPECT_EQ(job.spec().task(), task) << text;
    EXPECT_EQ(job.spec().has_task(), !task.empty()) << text;
    EXPECT_EQ(job.predicts_masks(), task == "segment") << text;
    EXPECT_EQ(job.input_extensions(0), extension) << text;
  }
}

TEST_F(StoreTest, OnlyTheClassScoresThatAJobCanShowAreKept) {
  const auto text_at = [](int step) {
    return fmt::format("step: {0} top1: {1} classes {{ name: 'at {0}' }} omitted_classes: 7", step, step == 2 ? 1 : 0);
  };
  for (int step = 1; step <= 20; ++step) {
    take_steps(step, step);
    if (step != 11) store.save_validation(job, parse<v1::Validation>(text_at(step)));
    if (step == 2) publish(step, "validation { " + text_at(step) + " }");
    if (step == 11) publish(step);
  }
  v1::Job found = store.find("j")->job;
  for (const v1::Validation& plain : {job.validation(), found.validation(), found.best_validation(),
                                      v1::Validation(store.checkpoints("j")[0].validation()),
                                      v1::Validation(store.history("j", 0, 9).validations(1))}) {
    EXPECT_THAT(plain.classes(), IsEmpty());
    EXPECT_EQ(plain.omitted_classes(), 0);
  }
  store.add_class_scores(found);
  EXPECT_EQ(found.validation().classes(0).name(), "at 20");
  EXPECT_EQ(found.best_validation().classes(0).name(), "at 2");
  EXPECT_EQ(found.validation().omitted_classes(), 7);
  SQLite::Database database(folder.database().string());
  EXPECT_EQ(
      database.execAndGet("SELECT group_concat(step) FROM (SELECT step FROM class_scores ORDER BY step)").getString(),
      "2,10,19,20");

  job.set_state(v1::JOB_STATE_QUEUED);
  store.end_attempt(job, {Ending::kCrashed});
  store.add_class_scores(job);
  EXPECT_EQ(job.validation().classes(0).name(), "at 10");
  store.mark_deleted("j");
  store.purge("j");
  EXPECT_EQ(database.execAndGet("SELECT count(*) FROM class_scores").getInt(), 0);
}

TEST_F(StoreTest, AnErrorIsBestAtItsLeast) {
  *job.mutable_spec() = parse<v1::JobSpec>("validation { metric: 'mae' mode: 'min' } checkpoint { keep_best: 1 }");
  store.save(job);
  for (int step = 0; const double mae : {3, 1, 2, 4}) {
    publish(++step, fmt::format("validation {{ scores {{ key: 'mae' value: {} }} }}", mae));
  }
  EXPECT_THAT(kept(), ElementsAre(2, 4));
  EXPECT_EQ(metric_of(store.find("j")->job.best_validation(), "mae"), 1);
}

TEST_F(StoreTest, RetentionKeepsTheLastAndTheEarliestBest) {
  publish(1, "validation { top1: 0.5 }");
  publish(2, "validation { top1: 0.9 }");
  publish(3, "validation { top1: 0.9 }");
  publish(4);
  publish(5, "validation { top1: 0.7 }");
  EXPECT_THAT(kept(), ElementsAre(2, 4, 5));
  EXPECT_EQ(weights(""), "weights 2");
  EXPECT_EQ(store.find("j")->job.best_validation().top1(), 0.9);
  EXPECT_EQ(weights("latest"), "weights 5");
  EXPECT_EQ(weights("4"), "weights 4");
  EXPECT_THAT(error_of([&] { weights("3"); }), HasSubstr("no checkpoint at step 3; it has 2, 4, 5"));
  EXPECT_THAT(error_of([&] { weights("../4"); }), HasSubstr("give best, latest or a step"));
}

TEST_F(StoreTest, TheBestLossIsTheLowestAndTheLatestAlwaysStays) {
  *job.mutable_spec() =
      parse<v1::JobSpec>("validation { metric: 'loss' mode: 'min' } checkpoint { keep_last: 0 keep_best: 1 }");
  store.save(job);
  publish(1, "validation { loss: nan }");
  publish(2, "validation { loss: 1 top1: 0.1 }");
  publish(3, "validation { loss: 2 top1: 0.9 }");
  publish(4, "validation { loss: 3 }");
  EXPECT_THAT(kept(), ElementsAre(2, 4));
}

TEST_F(StoreTest, WithoutValidationTheDefaultIsTheLatest) {
  EXPECT_THAT(error_of([&] { weights(""); }), HasSubstr("has no checkpoint"));
  publish(1);
  publish(2);
  EXPECT_EQ(weights(""), "weights 2");
  EXPECT_THAT(error_of([&] { weights("best"); }), HasSubstr("ask for latest"));
}

TEST_F(StoreTest, OpenWeightsOutliveTheirCheckpoint) {
  publish(1);
  const File exporting = checkpoints.open_weights(job, "latest", warn);
  publish(2);
  publish(3);
  EXPECT_THAT(kept(), ElementsAre(2, 3));
  EXPECT_EQ(exporting.read_all(), "weights 1");
}

TEST_F(StoreTest, FoldersWithoutRowsBlockNothingAndGo) {
  write_file(folder.checkpoints("j") / "step-00000001/model.safetensors", "from before the kill");
  write_file(folder.checkpoints("j") / "step-00000007/model.safetensors", "from before the kill");
  publish(1);
  publish(1);
  EXPECT_THAT(kept(), ElementsAre(1));
  EXPECT_EQ(weights("1"), "weights 1");
}

TEST_F(StoreTest, ASecondDaemonIsToldOfTheFirst) {
  folder.announce({"127.0.0.1", 1234}, {"127.0.0.1", 1235}, /*is_private=*/false);
  EXPECT_THAT(error_of([&] { StateFolder{scratch.path}; }),
              HasSubstr(fmt::format("another daemon (pid {}, at 127.0.0.1:1234)", ::getpid())));
  EXPECT_TRUE(fs::exists(scratch.path / "daemon.json"));
}

TEST_F(StoreTest, TheTokenIsPrivateAndLasts) {
  const std::string token = folder.token();
  EXPECT_EQ(token.size(), 48);
  EXPECT_EQ(fs::status(scratch.path / "token").permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(folder.token(), token);
  write_file(scratch.path / "token", "chosen\r\n");
  EXPECT_EQ(folder.token(), "chosen");
}

TEST_F(StoreTest, ALogKeepsItsStartAndItsEndAndAFollowerMissesNothing) {
  const auto line = [](int number) { return fmt::format("{:03}{}\n", number, std::string((1 << 20) - 4, 'x')); };
  LogReader follower(folder.job_log("j"), 0);
  for (int number = 0; number < 100;) {
    JobLog log(folder.job_log("j"));  // One attempt's.
    for (const int end = number + 25; number < end; ++number) {
      log.append(line(number));
      ASSERT_TRUE(follower.read() == line(number)) << number;
      ASSERT_LE(fs::file_size(folder.job_log("j")), JobLog::kMaxBytes);
    }
  }
  const std::string text = File::open(folder.job_log("j"), O_RDONLY).read_all();
  EXPECT_TRUE(text.starts_with(line(0) + line(1)));
  EXPECT_TRUE(text.ends_with(line(98) + line(99)));
  EXPECT_EQ(text.find("\ntraind: the log reached its limit"), 16 << 20);
  EXPECT_EQ(text.rfind("\ntraind: the log reached its limit"), 16 << 20);
}

}  // namespace
}  // namespace traind
