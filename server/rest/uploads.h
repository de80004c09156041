#pragma once

#include "server/rest/rest_call.h"

// The routes whose bodies are files.
namespace traind {

// Takes the files of a form as they arrive, or else a PredictRequest in JSON. Replies with the whole answer, in which
// each mask is one part.
void serve_predict(JobService& service, RestCall& call);

void serve_model_upload(JobService& service, RestCall& call);

// These take the files of a form as they arrive.
void serve_data_upload(JobService& service, RestCall& call);
void serve_blob_upload(JobService& service, RestCall& call);

}  // namespace traind
