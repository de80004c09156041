#pragma once

#include <string>

#include "server/store/deliveries.h"

namespace traind {

// The JSON that is posted: the job's own fields, `delivery_id`, and a line of `text` for Slack to show.
std::string message_body(const Delivery& delivery);

}  // namespace traind
