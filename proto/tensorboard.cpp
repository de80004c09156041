#include "proto/tensorboard.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <google/protobuf/unknown_field_set.h>

#include <bit>
#include <boost/crc.hpp>
#include <chrono>

#include "base/error.h"
#include "proto/scores.h"

namespace traind {
namespace {

// The numbers of the few fields of TensorBoard's messages that scalars take.
constexpr int kEventTime = 1;
constexpr int kEventStep = 2;
constexpr int kEventFileVersion = 3;
constexpr int kEventSummary = 5;
constexpr int kEventSessionLog = 7;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kValueScalar = 2;
constexpr int kSessionStatus = 1;
constexpr int kStatusStart = 1;

using Message = google::protobuf::UnknownFieldSet;

std::string encoded(const Message& message) {
  std::string bytes;
  message.SerializeToString(&bytes);
  return bytes;
}

template <typename Number>
std::string bytes_of(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// A record is its length and then its content, each followed by its CRC-32C, masked.
std::string checked(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return bytes + bytes_of(std::rotr<uint32_t>(crc.checksum(), 15) + 0xA282EAD8U);
}

// TensorBoard reads a folder's files in the order of their names.
File create_in(const std::filesystem::path& folder) {
  if (std::error_code error; !std::filesystem::create_directories(folder, error) && error) {
    refuse("cannot create the folder {}: {}", folder.string(), error.message());
  }
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  return File::open(folder / fmt::format("events.out.tfevents.{:.6f}.traind", now.count()),
                    O_WRONLY | O_CREAT | O_EXCL);
}

}  // namespace

EventFile::EventFile(const std::filesystem::path& folder, const v1::Job& job, int32_t steps_kept)
    : file_(create_in(folder)), start_seconds_(job.start_time().seconds()) {
  add_event(0, kEventFileVersion, "brain.Event:2");
  Message restart;
  restart.AddVarint(kSessionStatus, kStatusStart);
  add_event(steps_kept + 1, kEventSessionLog, encoded(restart));
}

void EventFile::add(const v1::StepRecord& step) {
  elapsed_seconds_ = step.elapsed_seconds();
  Scalars scalars{{"train/loss", step.loss()}, {"train/lr", step.lr()}};
  if (step.cached_bytes() > 0) {
    scalars.emplace_back("memory/allocated_bytes", step.allocated_bytes());
    scalars.emplace_back("memory/cached_bytes", step.cached_bytes());
  }
  add_scalars(step.step(), scalars);
}

void EventFile::add(const v1::Validation& validation) {
  Scalars scalars{{"validation/loss", validation.loss()}};
  for (const Score& score : scores_of(validation)) {
    scalars.emplace_back(fmt::format("validation/{}", score.name), score.value);
  }
  add_scalars(validation.step(), scalars);
}

void EventFile::add_scalars(int32_t step, const Scalars& scalars) {
  Message summary;
  for (const auto& [tag, number] : scalars) {
    Message value;
    value.AddLengthDelimited(kValueTag, tag);
    value.AddFixed32(kValueScalar, std::bit_cast<uint32_t>(static_cast<float>(number)));
    summary.AddLengthDelimited(kSummaryValue, encoded(value));
  }
  add_event(step, kEventSummary, encoded(summary));
}

void EventFile::add_event(int32_t step, int field, const std::string& content) {
  Message event;
  event.AddFixed64(kEventTime, std::bit_cast<uint64_t>(start_seconds_ + elapsed_seconds_));
  event.AddVarint(kEventStep, step);
  event.AddLengthDelimited(field, content);
  const std::string bytes = encoded(event);
  const std::string record = checked(bytes_of<uint64_t>(bytes.size())) + checked(bytes);
  file_.write(std::as_bytes(std::span(record)));
}

}  // namespace traind
