#include "server/rest/uploads.h"

#include <google/protobuf/stubs/strutil.h>

#include <utility>

#include "base/text.h"
#include "base/upload_listing.h"
#include "base/utf8.h"
#include "proto/json.h"
#include "proto/prediction_json.h"
#include "proto/uploads.h"
#include "server/http/multipart.h"
#include "server/service/job_service.h"

namespace traind {
namespace {

// JSON is held in memory, and a form is not.
constexpr size_t kMaxJsonBytes = 64 << 20;
constexpr size_t kMaxFormBytes = kMaxUploadBytes + (1 << 20);

// The files of a form, as the parts that Predict, UploadData and UploadBlobs take.
class FormFiles {
 public:
  explicit FormFiles(HttpExchange& exchange)
      : form_(exchange.header("Content-Type"), [&exchange] { return exchange.read_body(); }) {}

  bool next(v1::FilePart& part) {
    part.set_data(offset_ > 0 ? form_.read() : "");
    if (part.data().empty()) {
      const std::optional<MultipartReader::Part> file = form_.next_part();
      if (!file) return false;
      if (!file->filename) {
        refuse(
            "the form's field {:?} is not a file; send each file as in `curl -F file=@photo.jpg`, and put options in "
            "the URL",
            file->name);
      }
      path_ = valid_utf8(*file->filename);
      offset_ = 0;
      part.set_data(form_.read());
    }
    part.set_path(path_);
    part.set_offset(offset_);
    offset_ += std::ssize(part.data());
    return true;
  }

 private:
  MultipartReader form_;
  std::string path_;
  int64_t offset_ = 0;
};

// Merges a call's messages into one document as they come, with each mask and overlay as one part.
class MergedAnswer {
 public:
  explicit MergedAnswer(JsonStream::Write write) : write_(std::move(write)) {}

  void add(const v1::PredictResponse& answer) {
    if (!json_) json_.emplace(without_lists(answer), write_);
    for (const v1::Prediction& prediction : answer.predictions()) json_->add("predictions", prediction);
    for (const v1::FilePart& part : answer.masks()) add_part("masks", part);
    for (const v1::FilePart& part : answer.overlays()) add_part("overlays", part);
  }

  void finish() {
    end_file();
    json_.value().finish();
  }

 private:
  // `data` is a part's last field.
  static constexpr std::string_view kEndOfPart = R"("})";

  void add_part(std::string_view list, const v1::FilePart& part) {
    if (part.offset() == 0) begin_file(list, part.path());
    unencoded_ += part.data();
    encode(unencoded_.size() / 3 * 3);  // Base64 takes three bytes at a time.
  }

  void begin_file(std::string_view list, const std::string& path) {
    end_file();
    v1::FilePart empty;
    empty.set_path(path);
    const std::string text = to_json(empty);
    json_->add_text(list, std::string_view(text).substr(0, text.size() - kEndOfPart.size()));
    is_in_file_ = true;
  }

  void encode(size_t count) {
    std::string text;
    google::protobuf::Base64Escape({unencoded_.data(), count}, &text);
    json_->append(text);
    unencoded_.erase(0, count);
  }

  void end_file() {
    if (!std::exchange(is_in_file_, false)) return;
    encode(unencoded_.size());
    json_->append(kEndOfPart);
  }

  JsonStream::Write write_;
  std::optional<JsonStream> json_;
  bool is_in_file_ = false;
  std::string unencoded_;
};

void check_form(RestCall& call) {
  if (!is_multipart(call.exchange().header("Content-Type"))) {
    refuse("the body is not a form; send the files as in `curl -F file=@x.npy -F file=@y.npy`");
  }
  call.check_body_size(kMaxListedBytes, "the form");
}

// A blob that does not start at its first byte is called "SHA256-BYTES-OFFSET".
void take_offset_from_name(v1::FilePart& part) {
  const size_t dash = part.path().rfind('-');
  if (dash == part.path().find('-')) return;
  const std::optional<int64_t> offset = parse_count(std::string_view(part.path()).substr(dash + 1));
  if (!offset || *offset > kMaxListedBytes) refuse("{:?} does not end in an offset", part.path().substr(0, 200));
  part.set_offset(part.offset() + *offset);
  part.mutable_path()->resize(dash);
}

}  // namespace

void serve_predict(JobService& service, RestCall& call) {
  std::optional<v1::PredictRequest> first(std::in_place);
  std::optional<FormFiles> form;
  if (is_multipart(call.exchange().header("Content-Type"))) {
    call.check_body_size(kMaxFormBytes, "the form");
    call.read_url(*first);
    form.emplace(call.exchange());
  } else {
    call.read_json(*first, kMaxJsonBytes, "the body, which is not a form as from `curl -F file=@photo.jpg`,");
  }
  const auto receive = [&](v1::PredictRequest& request) {
    if (first) {
      request = *std::exchange(first, std::nullopt);
      return true;
    }
    request.Clear();
    return form && form->next(*request.add_files());
  };
  const char* lines_type = content_type(Route::Reply::kJsonLines);
  const bool wants_lines = call.exchange().header("Accept") == lines_type;
  bool has_boxes = false;
  const auto write = [&](std::string_view text) {
    if (!call.exchange().has_responded()) call.exchange().start_stream({wants_lines ? lines_type : kJsonType});
    has_boxes ? call.exchange().write(text) : call.exchange().write(without_box_fields(text));
  };
  MergedAnswer merged(write);
  service.predict(receive, call.caller(), [&](const v1::PredictResponse& answer) {
    has_boxes = has_boxes || is_from_detector(answer);
    wants_lines ? write(to_json(answer) + '\n') : merged.add(answer);
  });
  if (!wants_lines) merged.finish();
}

void serve_model_upload(JobService& service, RestCall& call) {
  if (is_multipart(call.exchange().header("Content-Type"))) {
    refuse("the body is a form; send the file itself, as in `curl --data-binary @net.onnx`");
  }
  call.check_body_size(kMaxModelBytes, "the model");
  v1::UploadModelRequest without_parameters;
  call.read_url(without_parameters);
  const auto receive = [&](v1::UploadModelRequest& part) {
    part.set_data(std::string(call.exchange().read_body()));
    return !part.data().empty();
  };
  call.reply(service.upload_model(receive, call.caller()));
}

void serve_data_upload(JobService& service, RestCall& call) {
  check_form(call);
  v1::UploadDataRequest parameters;
  call.read_url(parameters);
  FormFiles form(call.exchange());
  const auto receive = [&](v1::UploadDataRequest& request) {
    request = parameters;
    return form.next(*request.add_files());
  };
  call.reply(service.upload_data(receive, call.caller()));
}

void serve_blob_upload(JobService& service, RestCall& call) {
  check_form(call);
  v1::UploadBlobsRequest without_parameters;
  call.read_url(without_parameters);
  FormFiles form(call.exchange());
  const auto receive = [&](v1::UploadBlobsRequest& request) {
    request.Clear();
    if (!form.next(*request.add_blobs())) return false;
    take_offset_from_name(*request.mutable_blobs(0));
    return true;
  };
  call.reply(service.upload_blobs(receive, call.caller()));
}

}  // namespace traind
