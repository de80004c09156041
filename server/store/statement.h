#pragma once

#include <SQLiteCpp/Database.h>
#include <SQLiteCpp/Statement.h>
#include <google/protobuf/message_lite.h>

#include <string>

#include "base/error.h"

namespace traind {

template <typename Message>
Message decode(const std::string& blob) {
  Message parsed;
  if (!parsed.ParseFromString(blob))
    fail(ErrorCode::kDataLoss, "the database holds a damaged {}", parsed.GetTypeName());
  return parsed;
}

// A statement with its parameters bound in order. Messages are bound as blobs.
class Statement {
 public:
  template <typename... Values>
  Statement(SQLite::Database& database, const std::string& sql, const Values&... values) : statement_(database, sql) {
    (bind(values), ...);
  }

  template <typename Value>
  void bind(const Value& value) {
    if constexpr (std::is_base_of_v<google::protobuf::MessageLite, Value>) {
      const std::string bytes = value.SerializeAsString();
      statement_.bind(++bound_, bytes.data(), static_cast<int>(bytes.size()));
    } else {
      statement_.bind(++bound_, value);
    }
  }

  // Binds further parameters and executes. Afterwards the statement can be run again with all of its parameters.
  template <typename... Values>
  void run(const Values&... values) {
    (bind(values), ...);
    statement_.exec();
    reset();
  }

  void reset() {
    statement_.reset();
    bound_ = 0;
  }

  bool next() { return statement_.executeStep(); }
  SQLite::Column operator[](int column) { return statement_.getColumn(column); }

  template <typename Message>
  Message message(int column) {
    return decode<Message>(statement_.getColumn(column).getString());
  }

 private:
  SQLite::Statement statement_;
  int bound_ = 0;
};

}  // namespace traind
