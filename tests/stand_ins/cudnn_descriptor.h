#pragma once

#include <cudnn_graph.h>

#include <any>
#include <cstring>

#include "tests/stand_ins/calls.h"

namespace traind::stand_ins::cudnn {

struct Attribute {
  cudnnBackendAttributeType_t type;
  int64_t count;
  std::string bytes;
};

struct Descriptor;
Handles<Descriptor>& descriptors();

// Finalizing takes the attributes that have been set, and leaves their meaning.
struct Descriptor {
  // Each of these refuses an attribute that is missing, or is of another type.
  template <typename Element>
  std::vector<Element> take_all(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t element_type) {
    const auto entry = attributes.extract(name);
    require(!entry.empty(), "attribute {} has not been set", static_cast<int>(name));
    require(entry.mapped().type == element_type, "attribute {} has the wrong type", static_cast<int>(name));
    std::vector<Element> values(entry.mapped().count);
    std::memcpy(static_cast<void*>(values.data()), entry.mapped().bytes.data(), entry.mapped().bytes.size());
    return values;
  }

  template <typename Element>
  Element take(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t element_type) {
    const std::vector<Element> values = take_all<Element>(name, element_type);
    require(values.size() == 1, "attribute {} takes one value", static_cast<int>(name));
    return values[0];
  }

  template <typename Meaning>
  Meaning take_child(cudnnBackendAttributeName_t name) {
    return descriptors().find(take<void*>(name, CUDNN_TYPE_BACKEND_DESCRIPTOR))->as<Meaning>();
  }

  bool take_flag(cudnnBackendAttributeName_t name) { return has(name) && take<char>(name, CUDNN_TYPE_BOOLEAN) != 0; }
  bool has(cudnnBackendAttributeName_t name) const { return attributes.contains(name); }

  template <typename Meaning>
  const Meaning& as() const {
    const auto* found = std::any_cast<Meaning>(&meaning);
    require(found != nullptr, "a descriptor is not finalized, or is of the wrong kind");
    return *found;
  }

  cudnnBackendDescriptorType_t type;
  std::map<cudnnBackendAttributeName_t, Attribute> attributes;
  std::any meaning;
};

}  // namespace traind::stand_ins::cudnn
