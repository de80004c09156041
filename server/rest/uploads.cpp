#include "server/rest/uploads.h"

#include <utility>

#include "base/utf8.h"
#include "proto/uploads.h"
#include "server/http/multipart.h"
#include "server/service/job_service.h"

namespace traind {
namespace {

// JSON is held in memory, and a form is not.
constexpr size_t kMaxJsonBytes = 64 << 20;
constexpr size_t kMaxFormBytes = kMaxUploadBytes + (1 << 20);

// The files of a form, as the parts that Predict takes.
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

void merge(v1::PredictResponse answer, v1::PredictResponse& whole) {
  for (v1::FilePart& part : *answer.mutable_masks()) {
    if (part.offset() == 0) {
      *whole.add_masks() = std::move(part);
    } else {
      *whole.mutable_masks()->rbegin()->mutable_data() += part.data();
    }
  }
  answer.clear_masks();
  whole.MergeFrom(answer);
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
  v1::PredictResponse whole;
  service.predict(receive, call.caller(), [&](const v1::PredictResponse& answer) { merge(answer, whole); });
  call.reply(whole);
}

void serve_model_upload(JobService& service, RestCall& call) {
  if (is_multipart(call.exchange().header("Content-Type"))) {
    refuse("the body is a form; send the file itself, as in `curl --data-binary @net.onnx`");
  }
  call.check_body_size(kMaxUploadBytes, "the model");
  v1::UploadModelRequest without_parameters;
  call.read_url(without_parameters);
  const auto receive = [&](v1::UploadModelRequest& part) {
    part.set_data(std::string(call.exchange().read_body()));
    return !part.data().empty();
  };
  call.reply(service.upload_model(receive, call.caller()));
}

}  // namespace traind
